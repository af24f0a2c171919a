"""Sinks, soft caps, narrow values and trees in each kernel, and the memory that the kernels keep.

A GPU's path runs here on an imitation of its kernel.
"""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from attention_cases import Case, completions
from flash import imitated_flash
from lockstep._model.attention import block_plan, flex, kernels, part_plan
from lockstep._model.bounds import AttentionWindow
from trees import make_trees


@pytest.fixture(autouse=True)
def every_kernel_passes_its_test(monkeypatch):
    monkeypatch.setattr(kernels, "_verdicts", {})
    torch.manual_seed(0)
    yield
    assert all(kernels._verdicts.values())


def without_blocks():
    """Leave a call to the kernels that serve dropout, or float32 on a GPU."""
    return mock.patch.object(kernels, "_fits_blocks", return_value=False)


each_way = pytest.mark.parametrize("way", [contextlib.nullcontext, imitated_flash, without_blocks])


@each_way
@settings(max_examples=40)
@given(
    seed=st.integers(0, 1000),
    feature=st.sampled_from([None, "sinks", "cap"]),
    window=st.none() | st.builds(AttentionWindow, st.integers(1, 40), st.booleans()),
    sizes=st.sampled_from([(8, 8), (12, 6)]),
    has_ranges=st.booleans(),
    shares=st.sampled_from([True, True, False]),
    query_cost=st.sampled_from([0, 20]),
)
def test_a_tree_equals_its_samples(way, seed, query_cost, **settings):
    torch.manual_seed(seed)
    samples = [row["input_ids"] for row in make_trees(seed, 2, 4, 30)]
    # With these limits, a small call is divided as a large one is.
    limits = {"_PART_COST": 0, "_SMALL_PART": 0, "_KEYS_PER_SEQUENCE": 4, "_MOST_QUERIES": 16}
    with (
        way(),
        mock.patch.object(block_plan, "_WIDEST_MASK", 8),
        mock.patch.multiple(part_plan, _QUERY_COST=query_cost, **limits),
    ):
        assert Case(samples, **settings).error() < 1e-5


@pytest.mark.parametrize("feature", [None, "sinks", "cap"])
@each_way
def test_many_completions_of_a_prompt_equal_their_samples(way, feature):
    window = AttentionWindow(150, False)
    with way():
        assert Case(completions(2, 160, 6, 5), feature, window, has_ranges=True).error() < 1e-5


@settings(max_examples=20)
@given(
    seed=st.integers(0, 1000),
    window=st.none() | st.builds(AttentionWindow, st.integers(1, 400), st.booleans()),
    shares=st.booleans(),
)
def test_the_block_mask_for_soft_caps_hides_the_right_keys(seed, window, shares):
    """FlexAttention has no backward pass on a CPU, so its mask is applied here to plain scores."""

    def attend(query, key, value, mask, inner, cap):
        def blocks(counts, indices):
            listed = torch.arange(indices.shape[-1]) < counts[..., None]
            dense = torch.zeros_like(listed).scatter(-1, indices.long(), listed)
            return dense.repeat_interleave(128, -1).repeat_interleave(128, -2)

        at = torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
        visible = blocks(mask.kv_num_blocks, mask.kv_indices) & mask.mask_mod(0, 0, *at)
        visible ^= blocks(mask.full_kv_num_blocks, mask.full_kv_indices)
        key, value = (states.repeat_interleave(2, 1) for states in (key, value))
        scores = (query @ key.mT * inner).tanh() * cap
        return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value

    torch.manual_seed(seed)
    samples = [row["input_ids"] for row in make_trees(seed, 1, 2, 250)]
    with (
        mock.patch.object(kernels, "_fits_flex", return_value=True),
        mock.patch.object(flex, "_compiled", return_value=attend),
    ):
        assert Case(samples, "cap", window, has_ranges=True, shares=shares).error() < 1e-5


def keys_in_each_call(case):
    with imitated_flash() as forward:
        case.attend()  # The kernel is tested in this call.
        forward.reset_mock()
        case.attend()
    return [len(call.args[1]) for call in forward.call_args_list]


def test_a_gpu_takes_one_call_for_narrow_values_sinks_or_chunks():
    window = AttentionWindow(16, True)
    case = Case(completions(3, 20, 1, 20), "sinks", window, sizes=(24, 16), shares=False)
    assert keys_in_each_call(case) == [120]


def test_a_gpu_does_not_copy_a_prompt_for_each_completion(monkeypatch):
    monkeypatch.setattr(part_plan, "_PART_COST", 0)
    case = Case(completions(2, 100, 30, 2))
    assert keys_in_each_call(case) == [case.tokens, 200]


def kept_bytes(case):
    """Return the bytes that autograd keeps for a call, in tensors of floating-point numbers."""
    storages = {}

    def keep(tensor):
        if tensor.is_floating_point():
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        case.attend()
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("window", [None, AttentionWindow(200, False)])
@pytest.mark.parametrize("feature", [None, "sinks", "cap"])
@each_way
def test_neither_scores_nor_copies_of_a_prompt_are_kept(way, feature, window):
    case = Case(completions(1, 300, 12, 3), feature, window)
    with way():
        assert kept_bytes(case) < 2 * sum(each.nbytes for each in case.inputs)


@pytest.mark.parametrize("feature", [None, "cap"])
@each_way
def test_a_checkpoint_frees_the_states(way, feature):
    case, references = Case(completions(1, 50, 8, 3), feature), []

    def layer(*inputs):
        case.inputs = [each * 2 for each in inputs]
        references.extend(weakref.ref(each.untyped_storage()) for each in case.inputs)
        output, case.inputs = case.attend(), None
        return output

    with way():
        output = checkpoint(layer, *case.inputs, use_reentrant=False)
    gc.collect()
    assert output.grad_fn
    assert [reference() for reference in references] == [None] * 3
