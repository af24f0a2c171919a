"""The loader and pack_model on the device, for a model of each kind."""

import copy
import itertools
import logging
import unittest

import torch

import kinds
import lockstep
from calls import assert_same, forked_rows, labelled, padded, results
from device import DEVICE


def loader_for(model, rows):
    options = {"model": model, "gradient_accumulation_steps": 5, "device": DEVICE}
    return lockstep.PackedLoader(rows, kinds.BUDGET, **options)


class Models(unittest.TestCase):
    def setUp(self):
        logging.disable()
        self.addCleanup(logging.disable, logging.NOTSET)

    def test_the_gradient_in_float32(self):
        for kind in kinds.KINDS:
            with self.subTest(kind):
                case = kinds.make(kind)
                model = case.model.to(DEVICE)
                for batch in loader_for(model, case.rows):
                    model(**batch).loss.backward()
                kinds.assert_same_gradient(kinds.gradient(model).cpu(), kinds.expected(kind))

    def test_the_check_in_bf16(self):
        # With their kernels installed, hybrids can be packed.
        for kind in kinds.KINDS.keys() - {"state space", "hybrid"}:
            with self.subTest(kind):
                case = kinds.make(kind)
                model, rows = case.model.to(DEVICE, torch.bfloat16), case.rows
                if kind == "reward model":  # In torch 2.11, MSELoss cannot mix two dtypes.
                    rows = [r | {"labels": torch.tensor(r["labels"]).bfloat16()} for r in rows]
                assert loader_for(model, rows).layout == case.layout

    def test_pack_model_gives_the_plain_outputs_and_gradient(self):
        dense = "llama", "eager", "token types", "sliding window", "soft cap", "lora"
        precisions = (torch.float32, 1e-3), (torch.bfloat16, 0.05)
        for kind, side, (dtype, tolerance) in itertools.product(
            dense, ("right", "left"), precisions
        ):
            with self.subTest(kind, side=side, dtype=dtype):
                plain = kinds.make(kind).model.to(DEVICE, dtype).train()
                model = lockstep.pack_model(copy.deepcopy(plain))
                batch = {n: t.to(DEVICE) for n, t in labelled(padded(forked_rows(), side)).items()}
                got, want = results(model, batch), results(plain, batch)
                assert_same(got, want, tolerance)
                assert got[3] < 0.7 * want[3]

    def test_rounding_in_a_mixture_of_experts_refuses_nothing(self):
        for seed in range(12):
            with self.subTest(seed=seed):
                torch.manual_seed(seed)
                model = kinds.tiny("mixtral", num_local_experts=16, num_hidden_layers=6)
                assert (
                    loader_for(model.to(DEVICE, torch.bfloat16), kinds.texts()).layout == "packed"
                )
