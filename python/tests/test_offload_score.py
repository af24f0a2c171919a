"""Scoring several batches, which share each load of an offloaded weight."""

import contextvars
import threading
from contextlib import nullcontext

import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lockstep
from lockstep._offload.scoring.model_state import ModelState
from offloading import (
    ALL,
    BUDGET,
    IDS,
    Blocks,
    X,
    bytes_read,
    in_memory,
    on_meta,
    planned,
    save,
    with_lora,
)
from support import make_model, make_rows


@pytest.fixture
def blocks(tmp_path):
    file = save(tmp_path / "model.safetensors")
    return in_memory(file), planned(file)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_batches_cost_the_bytes_of_one_and_keep_the_callers_modes(blocks, mode):
    model, offloaded = blocks
    batches = [{"x": torch.randn(rows, X.shape[1])} for rows in range(1, 9)]
    with mode():
        offloaded(), offloaded(), offloaded()
        one, before = bytes_read(offloaded, ALL), offloaded.offload_stats.bytes_read
        found = lockstep.score(offloaded, batches)
        assert offloaded.offload_stats.bytes_read - before == one
        expected = [model(**batch) for batch in batches]
    assert all(map(torch.equal, found, expected))
    assert found[0].is_inference() == expected[0].is_inference()


def test_batches_may_take_different_ways(blocks):
    model, offloaded = blocks
    orders = [ALL, (), ALL[::-1], (3, 3, 0), ALL]
    for scored in blocks:
        assert all(map(torch.equal, lockstep.score(scored, orders), map(model, orders)))
    assert lockstep.score(offloaded, []) == []
    with pytest.raises(TypeError, match="batches is a single batch"):
        lockstep.score(offloaded, {"x": X})


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(st.sampled_from(ALL), max_size=12).map(tuple), min_size=2, max_size=4))
def test_any_ways_through_the_model_give_the_results_of_a_loop(blocks, orders):
    model, offloaded = blocks
    assert all(map(torch.equal, lockstep.score(offloaded, orders), map(model, orders)))


@pytest.mark.parametrize(("budget", "most_pauses"), [(BUDGET, 12), ("1GB", 0)])
def test_a_batch_pauses_only_for_loads(tmp_path, monkeypatch, budget, most_pauses):
    offloaded = lockstep.offload(on_meta(), save(tmp_path / "model.safetensors"), budget=budget)
    offloaded(), offloaded(), offloaded()
    pauses, is_unchanged = [], ModelState.is_unchanged
    monkeypatch.setattr(ModelState, "is_unchanged", lambda s: pauses.append(s) or is_unchanged(s))
    lockstep.score(offloaded, [ALL] * 4)
    assert len(pauses) / 4 <= most_pauses  # A batch has 16 steps.


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_one_batch_ends_them_all(blocks, error):
    def fail(x):
        raise error

    model, offloaded = blocks
    threads = set(threading.enumerate())
    with pytest.raises(error):
        lockstep.score(offloaded, [ALL, (0, 1, fail), ALL])
    assert set(threading.enumerate()) <= threads
    assert torch.equal(offloaded(), model())


class Stashing(Blocks):
    def forward(self, x):
        self.skip = x
        return super().forward(x=x) + self.skip


def test_a_model_that_keeps_a_batch_on_itself_gets_them_in_turn(tmp_path):
    file, batches = save(tmp_path / "model.safetensors"), [X, X + 1]
    offloaded = lockstep.offload(on_meta(Stashing), file, budget=BUDGET)
    for _ in range(2):
        expected = map(in_memory(file, Stashing), batches)
        assert all(map(torch.equal, lockstep.score(offloaded, batches), expected))


@pytest.mark.parametrize("where", ["", "blocks.3", "blocks.7.2"])
def test_a_hook_that_lasts_for_one_call_sees_no_other_batch(blocks, where):
    def scaled(model, factor):
        with model.get_submodule(where).register_forward_hook(lambda _, __, y: y * factor):
            return model()

    expected, found = (lockstep.score(model, [2, 3, 4], scaled) for model in blocks)
    assert all(map(torch.equal, found, expected))


def test_a_parameter_that_is_swapped_for_one_call_reaches_no_other_batch(blocks):
    def swapped(model, bias):
        return torch.func.functional_call(model, {"blocks.7.2.bias": bias}, ())

    expected, found = (lockstep.score(model, X.unbind(), swapped) for model in blocks)
    assert all(map(torch.equal, found, expected))


def test_a_hook_that_stays_reads_each_batchs_context_and_costs_no_load(blocks):
    factor = contextvars.ContextVar("factor", default=1)

    def scaled(model, value):
        factor.set(value)
        return model()

    model, offloaded = blocks
    for each in blocks:
        each.blocks[3].register_forward_hook(lambda _, __, y: y * factor.get())
    one, before = bytes_read(offloaded, ALL), offloaded.offload_stats.bytes_read
    found = lockstep.score(offloaded, [2, 3, 4], scaled)
    assert offloaded.offload_stats.bytes_read - before == one
    assert all(map(torch.equal, found, [scaled(model, value) for value in (2, 3, 4)]))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_peft_may_change_the_model_for_the_length_of_a_call(tmp_path, family):
    """It parametrizes the experts, switches adapters off, and passes their names by hooks."""
    make_model(family).save_pretrained(tmp_path)
    budget = "70KB" if family == "llama" else "220KB"
    model = with_lora(lockstep.offload_pretrained(tmp_path, budget=budget), None).eval()

    def logits(model, way):
        with model.disable_adapter() if way == "off" else nullcontext():
            by_name = way == "named" and family == "llama"
            return model(
                IDS, **{"adapter_names": ["__base__", "default"]} if by_name else {}
            ).logits

    ways = ["on", "off", "on", "named", "on"]
    with torch.no_grad():
        expected = [logits(model, way) for way in ways]
    assert not torch.equal(expected[0], expected[1])
    assert all(map(torch.equal, lockstep.score(model, ways, logits), expected))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("function", [lockstep.log_probs, lambda model, batch: model(**batch).loss])
def test_packed_and_plain_batches_get_their_own_scores(tmp_path, family, function):
    make_model(family, num_hidden_layers=4).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    size = sum(parameter.nbytes for parameter in model.parameters())
    offloaded = lockstep.offload_pretrained(tmp_path, budget=size // 2)
    loader = lockstep.PackedLoader(
        make_rows(20), 48, model=[model, offloaded], gradient_accumulation_steps=3
    )
    batches = list(loader)
    if function is not lockstep.log_probs:
        ids = torch.arange(12).view(2, 6)
        batches.insert(1, {"input_ids": ids, "labels": ids, "attention_mask": ids > 1})
    for _ in range(4):  # The first call of log_probs also runs the check of the last layer.
        before = offloaded.offload_stats.bytes_read
        found = lockstep.score(offloaded, batches, function)
        assert all(map(torch.equal, found, lockstep.score(model, batches, function)))
    assert offloaded.offload_stats.bytes_read - before < size
