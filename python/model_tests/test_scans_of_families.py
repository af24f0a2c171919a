"""The recurrent layer of each family follows segments, and gives what each sample gives alone."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import kinds
import lockstep
from calls import forked_rows
from forked import fork, join_as_launched
from scanning import (
    FAMILIES,
    Tree,
    alone,
    assert_same,
    call_following,
    can_follow,
    errors,
    make_layer,
    packed,
)
from support import make_model

PRESENT = [family for family in FAMILIES if can_follow(family)]


@pytest.mark.parametrize("family", PRESENT)
def test_random_trees(family):
    layer = make_layer(family)
    for seed in range(4):
        tree = Tree.draw(seed, deep=seed == 3)
        assert_same(packed(layer, tree, padding=seed), alone(layer, tree))


@pytest.mark.parametrize("family", PRESENT)
def test_bf16_weights_and_autocast(family):
    def under_autocast(*arguments):
        with torch.autocast("cpu", torch.bfloat16):
            return call_following(*arguments)

    layer, tree = make_layer(family), Tree.draw(1, longest=40)
    expected = alone(layer, tree)
    mixed = packed(layer, tree, call=under_autocast)
    rounded = errors(alone(layer.bfloat16(), tree), expected)
    for got in mixed, packed(layer, tree):
        assert_same(got, expected, tolerance=3 * max(rounded.values()))


# The longest rows exceed a batch, and all share a prefix.
ROWS = [{"input_ids": ids, "labels": ids} for ids in forked_rows((90, 7, 20, 45), prefix=25)]
SPLIT = [family for family in ("qwen3_5_text", "bamba", "jamba") if can_follow(family)]


def split_under_fsdp2(rank, reentrant):
    join_as_launched(rank, 2)
    mesh, gradients = init_device_mesh("cpu", (2,)), []
    for family in SPLIT:
        model = make_model(family, vocab_size=256, **FAMILIES[family]).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for module in *model.model.layers, model:
            fully_shard(module, mesh=mesh)
        options = {"share_prefixes": True, "context_parallel": True, "groups": [0] * len(ROWS)}
        for batch in lockstep.pack_step(ROWS, 64, model=model, divide_groups=True, **options):
            (model(**batch).loss * 2).backward()
        gradients.append(kinds.gradient(model).tolist())
    return gradients


@pytest.mark.parametrize("reentrant", [False, True])
def test_models_on_samples_that_are_split_across_ranks(reentrant):
    gradients, _ = fork(2, split_under_fsdp2, reentrant)
    for family, got in zip(SPLIT, gradients, strict=True):
        model = make_model(family, vocab_size=256, **FAMILIES[family])
        kinds.backward_alone(kinds.Case(model, "", ROWS))
        kinds.assert_same_gradient(torch.tensor(got), kinds.gradient(model))
