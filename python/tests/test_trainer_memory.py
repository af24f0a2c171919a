"""Trainers under a limit on memory take the same steps, and never hold more than the limit."""

import re

import pytest
import torch
from datasets import Dataset

from attention_cases import copy_keys
from lockstep._memory.meters import TensorCounter, bytes_of
from recipes import new_trainer
from support import VOCABULARY, weights

CPU, MIB = torch.device("cpu"), 2**20
FOR_TENSORS = 2 / 3  # of a small limit on a CPU
MODEL = {"num_hidden_layers": 4}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
COPIES_KEYS = {"model": MODEL | {"sliding_window": 1000}, "family": "mistral"}
COPIES_KEYS |= {"gradient_checkpointing": False, "per_device_train_batch_size": 24}


@pytest.fixture(autouse=True)
def no_room_for_fragmentation(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")


def rows(lengths, shared=0):
    generator = torch.Generator().manual_seed(0)
    prefix, *rests = (
        torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in (shared, *lengths)
    )
    return Dataset.from_list([{"input_ids": prefix + rest} for rest in rests])


def train(directory, dataset, memory=None, attention=None, **config):
    """Return the update, and the most bytes that tensors held if there is a limit."""
    config = {"max_steps": 2, "max_length": None, "gradient_accumulation_steps": 1} | config
    config = {"gradient_checkpointing": True, "ours": {"memory": memory}} | config

    def with_data(kind):
        return lambda **given: kind(**given | {"train_dataset": dataset})

    trainer = new_trainer("SFT", bool(memory), directory, extend=with_data, **config)
    if attention:
        trainer.model.set_attn_implementation(attention)
    before = weights(trainer.model)
    if not memory:
        trainer.train()
        return weights(trainer.model) - before, None
    with TensorCounter(CPU) as counter:
        trainer.train()
    return weights(trainer.model) - before, counter.peak + bytes_of([before], CPU)


@pytest.mark.parametrize(
    ("dataset", "config"),
    [
        (([40, 500, 90, 200] * 2,), {"model": MODEL, "optim": "adamw_torch", "adam_epsilon": 0.01}),
        (([6] * 48, 120), COPIES_KEYS),
    ],
    ids=["long samples", "copied keys"],
)
def test_a_limit_holds_from_the_first_step_and_changes_no_update(
    tmp_path, monkeypatch, dataset, config
):
    if config is COPIES_KEYS:
        copy_keys(monkeypatch)
    want, _ = train(tmp_path, rows(*dataset), **config)
    got, peak = train(tmp_path, rows(*dataset), 5 * MIB, **config)
    assert (got - want).norm() < 1e-3 * want.norm()
    assert MIB < peak <= FOR_TENSORS * 5 * MIB


def test_copies_of_keys_shrink_the_batches_but_do_not_end_the_sharing(
    tmp_path, caplog, monkeypatch
):
    copy_keys(monkeypatch)
    train(tmp_path, rows([6] * 24, 120), "5MiB", max_steps=1, **COPIES_KEYS)
    (computed,) = re.findall(r"first step had .* ([\d,]+) computed", caplog.text)
    assert 120 + 6 * 24 < int(computed.replace(",", "")) < 126 * 24 / 2


def test_a_row_that_cannot_fit_is_refused_at_once_with_the_length_that_can(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)3,000 tokens exceeds.*raise memory") as caught:
        train(tmp_path, rows([20] * 99 + [3000]), "3MiB", model=MODEL)
    longest = int(re.search(r"the ([\d,]+) that fit", str(caught.value))[1].replace(",", ""))
    _, peak = train(tmp_path, rows([20, longest] * 2), "3MiB", model=MODEL, max_steps=1)
    # In so narrow a model, attention's masks take a little more than the room left for them.
    assert 1.5 * MIB < peak <= 1.05 * FOR_TENSORS * 3 * MIB


def test_a_stream_is_held_to_the_limit_when_a_longer_row_arrives(tmp_path):
    """Eager attention stores its scores, so a row takes more than its share of tokens suggests."""
    stream, config = rows([20] * 4 + [900] * 4).to_iterable_dataset(), MODEL | EXPERTS
    with pytest.raises(ValueError, match=r"900 tokens exceeds .* memory=12.0 MiB"):
        train(tmp_path, stream, "12MiB", attention="eager", model=MODEL)
    # The scores of a model with sinks are not stored, so the same rows are accepted.
    gpt_oss = {"model": config, "family": "gpt_oss", "router_aux_loss_coef": 0.0}
    assert train(tmp_path, stream, "12MiB", **gpt_oss)[0].any()


def test_a_misspelt_limit_is_refused_before_training(tmp_path):
    with pytest.raises(ValueError, match="memory"):
        new_trainer("SFT", True, tmp_path, ours={"memory": "40GiBB"})
