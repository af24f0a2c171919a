"""Trains a tiny model of any kind on a tree of rows, and finds out what Lockstep made of it.

Each way of training is compared with the gradient of each sample alone. Whether prefixes were
shared is measured by the tokens that reached the model's embedding, and not taken from a log.
"""

import contextlib
import logging
import random
import re
from typing import NamedTuple
from unittest import SkipTest

import torch
import transformers
from torch import nn

import lockstep
from kinds import Case, assert_same_gradient, backward_alone, gradient
from lockstep._errors import InexactError
from lockstep._model.info import ModelInfo
from lockstep._model.mixers.hooks import mixers_of
from trees import distinct_tokens
from zoo import ORDINARY_TOKENS, tiny_model

SHARES, PACKS, PADDED, REFUSED, NOT_BUILT = "shares", "packs", "padded", "refused", "not built"
BUDGET = 256


class Result(NamedTuple):
    outcome: str
    note: str = ""


def tree_of_rows():
    """Return rows that branch at several depths, a prefix of another row, and unrelated rows."""
    # No token occurs twice in a sample. Doge's top-k would choose between two such keys at random.
    unused = iter(random.Random(0).sample(ORDINARY_TOKENS, len(ORDINARY_TOKENS)))

    def tokens(count):
        return [next(unused) for _ in range(count)]

    prompt, turn = tokens(19), tokens(14)
    samples = [
        prompt + tokens(6),
        prompt + turn + tokens(12),
        tokens(5),
        prompt + turn + tokens(1),
        prompt[:10] + tokens(17),
        tokens(23),
        prompt + turn[:7],
    ]
    return [
        {"input_ids": ids, "labels": [-100] * (2 + i) + ids[2 + i :]}
        for i, ids in enumerate(samples)
    ]


ROWS = tree_of_rows()
REAL_TOKENS = sum(len(row["input_ids"]) for row in ROWS)


def rows_with_pad_tokens():
    """RoBERTa gives a pad token no position of its own, even inside a sample."""
    ids = [[0 if token % 7 == 0 else token for token in row["input_ids"]] for row in ROWS]
    return [{"input_ids": tokens, "labels": tokens} for tokens in ids]


def results_of(kind, make=tiny_model):
    """Return the results of `pack_step` and `pack_model`, and assert that neither is wrong.

    A model that transformers can pack by itself must also be packed by Lockstep.

    Args:
        make: A function that builds the same model of a kind each time that it is called.
    """
    try:
        want = gradient_alone(make(kind))
    except SkipTest as skip:
        return Result(NOT_BUILT, str(skip)), Result(NOT_BUILT)
    results = through_pack_step(make(kind), want), through_pack_model(make(kind), want)
    if any(result.outcome in (PADDED, REFUSED) for result in results):
        assert not packs_without_lockstep(make(kind), want), "transformers can pack this model"
    return results


def gradient_alone(model):
    backward_alone(Case(model.train(), "padded", ROWS))
    return gradient(model)


def through_pack_step(model, want):
    """Train on the batches of `pack_step`, and assert that the gradient is `want`."""
    model.train()
    with logged() as messages:
        try:
            batches = lockstep.pack_step(
                ROWS, BUDGET, model=model, share_prefixes=True, fallback=False
            )
        except InexactError as error:
            return Result(REFUSED, reason_in([error.problem]))

    def step():
        for batch in batches:
            model(**batch).loss.backward()

    assert_same_gradient(gradient_of(model, step), want)
    is_padded = any(len(batch["input_ids"]) > 1 for batch in batches)
    return result_of(model, tokens_computed(model, step), is_padded, messages)


def through_pack_model(model, want):
    """Train on one padded batch under `pack_model`, and assert that the gradient is `want`.

    A model that is left as it is must give what it gives without Lockstep. That is not `want` if
    the model lets a sample see its padding.
    """
    batch = padded_batch()
    labels = batch.pop("labels")

    def step():
        logits = model(**batch).logits[:, :-1]
        nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten()).backward()

    without_lockstep = gradient_of(model.train(), step)
    with logged() as messages:
        lockstep.pack_model(model)
        got = gradient_of(model, step)
        tokens = tokens_computed(model, step)
    is_padded = tokens > REAL_TOKENS
    assert_same_gradient(got, without_lockstep if is_padded else want)
    return result_of(model, tokens, is_padded, messages)


def packs_without_lockstep(model, want):
    """Report whether the model's own loss is right on a row that transformers' collator packs."""
    model.train()
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(ROWS)
    try:
        got = gradient_of(model, lambda: model(**batch, use_cache=False).loss.backward())
        assert_same_gradient(got, want)
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def padded_batch():
    def padded(name, value):
        rows = [torch.tensor(row[name]) for row in ROWS]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    ids, labels = padded("input_ids", 0), padded("labels", -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def gradient_of(model, step):
    step()
    return gradient(model)


def tokens_computed(model, step):
    """Count the tokens that a step embeds. Lockstep's checks must have run in an earlier step."""
    embedding, counts = model.get_input_embeddings(), []
    with embedding.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel())):
        step()
    assert counts
    return sum(counts)


def result_of(model, tokens, is_padded, messages):
    if is_padded:
        return Result(PADDED, reason_in(messages))
    if tokens == distinct_tokens(ROWS):
        return Result(SHARES, layers_that_repeat(model))
    return Result(PACKS, reason_in(messages))


def layers_that_repeat(model):
    """Name the layers that compute a shared prefix once for each sample, unless they are tables."""
    mixers = mixers_of(ModelInfo(model).backbone).items()
    apart = (module for module, mixer in mixers if mixer.signature)
    names = {f"`{type(m).__name__}`" for m in apart if not isinstance(m, nn.Embedding)}
    return f"The prefix is repeated in {' and '.join(sorted(names))}." if names else ""


def reason_in(messages):
    """Return what Lockstep has said last about a model, without the model's name or any error."""
    if not messages:
        return ""
    reason = messages[-1].rpartition(", since ")[2]
    return "It " + re.sub(r"^\w+ |( \(\w+Error)?: .*", "", reason) + "."


@contextlib.contextmanager
def logged():
    """Collect Lockstep's warnings."""
    messages, logger = [], logging.getLogger("lockstep")

    def keep(record):
        if record.levelno >= logging.WARNING:
            messages.append(record.getMessage().removeprefix("lockstep: "))

    logger.addFilter(keep)
    try:
        yield messages
    finally:
        logger.removeFilter(keep)
