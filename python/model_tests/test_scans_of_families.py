"""The recurrent layer of each family follows segments, and gives what each sample gives alone."""

import pytest
import torch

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
