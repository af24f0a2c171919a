"""Recurrent layers on the device, with whichever of their fast kernels are installed."""

import copy
import logging
import unittest

import torch

from device import DEVICE, needs_gpu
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

# Whole samples, a tree that is scanned level by level, and a tree that is scanned in two passes.
TREES = (
    Tree.draw(0, share=0),
    Tree.draw(2, longest=300),
    Tree.draw(1, samples=12, share=1, deep=True),
)
# The fast kernels multiply float32 as TensorFloat-32, which keeps as few digits as float16.
TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.15}


def assert_within_rounding(got, want, layer, tree):
    """Require that packing ends no further from float32 than the plain layer does.

    In bfloat16, the gradients of a plain Jamba layer are themselves off by up to a third.
    """
    exact = alone(copy.deepcopy(layer).float(), tree)
    assert_same(got, exact, max(errors(want, exact).values()))


class Scans(unittest.TestCase):
    def setUp(self):
        logging.disable()
        self.addCleanup(logging.disable, logging.NOTSET)

    def layers(self, dtype):
        return [(f, make_layer(f).to(DEVICE, dtype)) for f in FAMILIES if can_follow(f)]

    def test_segments_give_what_each_sample_gives_alone(self):
        for dtype, tolerance in TOLERANCES.items():
            for family, layer in self.layers(dtype):
                # Without its kernel, Mamba takes several calls for each token.
                for number, tree in enumerate(TREES[:: 2 if family in ("mamba", "jamba") else 1]):
                    with self.subTest(family, dtype=dtype, tree=number):
                        got, want = packed(layer, tree, padding=3), alone(layer, tree)
                        if max(errors(got, want).values()) >= tolerance:
                            assert_within_rounding(got, want, layer, tree)

    def test_a_nan_stays_in_its_branch(self):
        tree = TREES[2]
        tokens, poisoned = tree.tokens(), tree.samples[3][-1]
        for family, layer in self.layers(torch.bfloat16):
            with self.subTest(family), torch.no_grad():
                inputs = tree.random_states(layer, 0)
                inputs[poisoned] = torch.nan
                outputs = call_following(layer, tree.row(), inputs[tokens])
                spoiled = outputs.isnan().any(-1).nonzero().flatten().tolist()
                assert spoiled == [tokens.index(poisoned)]

    @needs_gpu
    def test_no_layer_after_the_first_waits_for_the_gpu(self):
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        for family in "qwen3_5_text", "mamba2", "lfm2":
            with self.subTest(family):
                torch.cuda.set_sync_debug_mode("default")
                layer, tree = make_layer(family).to(DEVICE, torch.bfloat16), TREES[2]
                row, hidden = tree.row(), tree.random_states(layer, 0)[tree.tokens()]
                for mode in "default", "error":
                    torch.cuda.set_sync_debug_mode(mode)
                    call_following(layer, row, hidden).sum().backward()
