"""Every causal model of transformers gets the gradient of each sample alone, as the manual says."""

import peft
import pytest
import torch
from torch import nn

import lockstep
from forked import fork, join_as_launched
from kinds import Case, assert_same_gradient, backward_alone, gradient
from models_table import documented_rows, generated_text, row_of, text_of
from zoo import causal_kinds, tiny_model
from zoo_results import NOT_BUILT, SHARES, results_of, rows_with_pad_tokens

STALE = "docs/supported-models.md is out of date: run `make models-table`"
ROWS = documented_rows()


@pytest.mark.parametrize("kind", causal_kinds())
def test_a_model_is_exact_and_has_the_documented_result(kind):
    assert row_of(kind) == ROWS.get(kind), STALE


def as_fine_tuned(kind):
    """Return a model with eager attention, activation checkpointing and a LoRA on most layers."""
    model = tiny_model(kind, attn_implementation="eager")
    model.config.use_cache = False  # RoFormer cannot checkpoint with a cache.
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    head = model.get_output_embeddings()
    names = [n for n, m in model.named_modules() if type(m) is nn.Linear and m is not head]
    names = [name for name in names if not name.endswith("out_proj")]  # PEFT refuses Mamba's.
    if not names:
        return model
    options = {"r": 2, "lora_alpha": 1, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=names, **options))


@pytest.mark.parametrize("kind", [kind for kind, row in ROWS.items() if row[1:3] == [SHARES] * 2])
def test_a_model_also_shares_with_eager_attention_checkpointing_and_lora(kind):
    assert [result.outcome for result in results_of(kind, as_fine_tuned)] == [SHARES, SHARES]


def split_across_ranks(rank, kind):
    join_as_launched(rank, 2)
    model, rows = tiny_model(kind), rows_with_pad_tokens()
    for batch in lockstep.pack_step(rows, 32, model=model, context_parallel=True):
        model(**batch).loss.backward()
    return gradient(model).tolist()


@pytest.mark.parametrize("kind", ["roberta", "whisper"])
def test_a_model_with_its_own_positions_or_loss_is_exact_on_split_samples(kind):
    model = tiny_model(kind)
    backward_alone(Case(model, "packed", rows_with_pad_tokens()))
    got = torch.tensor(fork(2, split_across_ranks, kind)).sum(dim=0)
    assert_same_gradient(got, gradient(model))


def test_the_page_has_no_other_models_and_the_right_totals():
    assert list(ROWS) == sorted(causal_kinds()), STALE
    assert generated_text() == text_of(list(ROWS.values())), STALE


@pytest.mark.parametrize("column", [1, 2], ids=["loader", "pack_model"])
def test_most_models_share_prefixes(column):
    outcomes = [row[column] for row in ROWS.values() if row[column] != NOT_BUILT]
    assert outcomes.count(SHARES) >= 0.85 * len(outcomes)
