"""Recurrent layers that follow the segments of a packed row, beside each sample alone."""

import inspect
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lockstep._data.plans.placement import NO_FILLER, Sample
from lockstep._model.scans import following, schedule
from scanning import WIDTH, Tree, alone, assert_same, call_following, can_follow, make_layer, packed

ONE_OF_EACH = [family for family in ("qwen3_next", "lfm2", "mamba2", "mamba") if can_follow(family)]


def token_by_token(q, k, v, g, beta, initial_state=None, output_final_state=False, cu_seqlens=None):
    """The delta rule with the interface of flash-linear-attention."""
    offsets = [0, k.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    outputs, finals = [], []
    for number, (start, stop) in enumerate(itertools.pairwise(offsets)):
        state = k.new_zeros(k.shape[2], k.shape[3], v.shape[3])
        state = state if initial_state is None else initial_state[number]
        for t in range(start, stop):
            state = state * g[0, t, :, None, None].exp()
            error = v[0, t, :, None] - k[0, t, :, None] @ state
            state = state + (k[0, t] * beta[0, t, :, None])[..., None] * error
            outputs.append((q[0, t, :, None] @ state)[:, 0])
        finals.append(state)
    return torch.stack(outputs)[None], torch.stack(finals) if output_final_state else None


class OwnLayer(nn.Module):
    """A layer of no library, which pads its dilated convolution itself and has a fast kernel."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.project, self.conv = nn.Linear(WIDTH, 60), nn.Conv1d(60, 60, 3, dilation=2)

    def forward(self, hidden):
        mixed = self.conv(F.pad(self.project(hidden).mT, (4, 0))).mT
        q, k, v, g, beta = mixed.unflatten(-1, (2, 30)).split([6, 6, 16, 1, 1], -1)
        g, beta = -0.1 * g[..., 0].sigmoid(), beta[..., 0].sigmoid()
        return token_by_token(q, F.normalize(k, dim=-1), v, g, beta)[0].flatten(2)


def layer_of(family):
    return OwnLayer() if family == "own" else make_layer(family)


@pytest.mark.parametrize("family", [*ONE_OF_EACH, "own"])
def test_trees_and_whole_samples_give_what_each_sample_gives_alone(family):
    layer, longest = layer_of(family), 12 if family in ("own", "mamba") else 150
    for seed, share in (0, 0), (1, 0.85), (2, 0.85):
        tree = Tree.draw(seed, longest=longest, share=share)
        assert_same(packed(layer, tree, padding=seed), alone(layer, tree))


@pytest.mark.parametrize("family", [*ONE_OF_EACH, "own"])
def test_a_nan_reaches_only_the_later_tokens_of_its_samples(family):
    layer, tree = layer_of(family), Tree.draw(4, longest=9)
    tokens = tree.tokens()
    for poisoned in [sample[-1] for sample in tree.samples][::2]:
        inputs = tree.random_states(layer, 0)
        inputs[poisoned] = torch.nan
        outputs = call_following(layer, tree.row(), inputs.requires_grad_()[tokens])
        outputs.sum().backward()
        others = {token for sample in tree.samples if poisoned not in sample for token in sample}
        assert outputs[tokens.index(poisoned)].isnan().any()
        assert outputs[[tokens.index(token) for token in others]].isfinite().all()
        others -= {token for sample in tree.samples if poisoned in sample for token in sample}
        assert inputs.grad[list(others)].isfinite().all()


def test_a_deep_tree_takes_two_calls_of_a_fast_kernel(monkeypatch):
    layer, tree = OwnLayer(), Tree.draw(0, samples=12, longest=5, share=1, deep=True)
    expected, calls, kernel = alone(layer, tree), [], token_by_token

    def counted(*args, **kwargs):
        calls.append(torch.is_grad_enabled())
        return kernel(*args, **kwargs)

    counted.__signature__ = inspect.signature(kernel)
    monkeypatch.setattr(sys.modules[__name__], "token_by_token", counted)
    assert_same(packed(layer, tree), expected)
    assert sum(calls) == 2


@pytest.mark.parametrize("family", ONE_OF_EACH[2:])
def test_state_spaces_in_two_passes(family, monkeypatch):
    monkeypatch.setattr(schedule, "_CALL_TOKENS_ON_CPU", 2048)
    layer, tree = make_layer(family), Tree.draw(3, samples=8, longest=12, share=1, deep=True)
    assert_same(packed(layer, tree), alone(layer, tree))


def test_other_threads_and_later_calls_find_the_layer_unchanged():
    layer, tree = make_layer("qwen3_next"), Tree.draw(0, longest=9)
    hidden = tree.random_states(layer, 0)[tree.tokens()][None]
    owners = sys.modules[type(layer).__module__], layer, layer.conv1d
    expected, before = layer(hidden), [dict(vars(owner)) for owner in owners]
    with following(layer, tree.row()), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(layer, hidden).result(), expected)
        inside = pool.submit(call_following, layer, tree.row(), hidden[0]).result()
        assert torch.equal(layer(hidden)[0], inside)
        assert not torch.allclose(inside, expected[0])
    assert [vars(owner) for owner in owners] == before


def test_what_cannot_follow_a_row_is_refused():
    tree = Tree.draw(0, longest=9)
    hidden = torch.zeros(1, 2, len(tree.tokens()))
    centered, causal = nn.Conv1d(2, 2, 3, padding=1), nn.Conv1d(2, 2, 3, padding=2)
    with following(centered, tree.row()), pytest.raises(NotImplementedError, match="not a causal"):
        centered(hidden)
    with following(causal, tree.row()), pytest.raises(NotImplementedError, match="not one row"):
        causal(hidden[..., 1:])


def checkpointed(layer, row, hidden):
    return checkpoint(call_following, layer, row, hidden, use_reentrant=False)


def split_samples(_):
    # The last rank of this tree neither sends nor receives a state.
    entries = [(0, 0, 5), (0, 5, 6), (1, 0, 3)]
    idle = Tree(
        [[*range(6)], [6, 7, 8]], [[(Sample(NO_FILLER, 0, n), a, b)] for n, a, b in entries]
    )
    trees = [idle, *(Tree.draw(seed, longest=12, ranks=3) for seed in range(2))]
    for family in [*ONE_OF_EACH, "own"]:
        layer = layer_of(family)
        for tree, call in zip(trees, [call_following, checkpointed, call_following], strict=True):
            got = packed(layer, tree, dist.get_rank(), padding=dist.get_rank(), call=call)
            for value in got.values():
                dist.all_reduce(value)
            if dist.get_rank() == 0:
                assert_same(got, alone(layer, tree))
    return True


def test_samples_that_are_split_across_ranks(on_ranks):
    assert on_ranks(3, split_samples) == [True] * 3
