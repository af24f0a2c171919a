"""A model whose weights are streamed to the device, beside the same model held there."""

import tempfile
import unittest

import torch

import kinds
import lockstep
from device import DEVICE


class Offload(unittest.TestCase):
    def test_outputs_are_those_of_the_whole_model(self):
        torch.manual_seed(0)
        model = kinds.tiny("llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=8)
        size = sum(p.nbytes for p in model.parameters())
        with tempfile.TemporaryDirectory() as directory, torch.no_grad():
            model.save_pretrained(directory)
            offloaded = lockstep.offload_pretrained(directory, budget=size // 3, device=DEVICE)
            model.to(DEVICE).eval()
            # A long batch has slow kernels, so a load that overwrote a slot too early would show.
            for length in 9, 300, 9, 300:
                tokens = torch.randint(200, (4, length), device=DEVICE)
                assert torch.equal(offloaded(tokens).logits, model(tokens).logits)
            assert offloaded.offload_stats.bytes_read > size // 2

    def test_scores_through_experts_are_those_of_the_whole_model(self):
        torch.manual_seed(0)
        model = kinds.tiny("mixtral", hidden_size=256, intermediate_size=512, num_hidden_layers=4)
        size = sum(p.nbytes for p in model.parameters())
        batches = [torch.randint(200, (1, length), device=DEVICE) for length in (1, 9, 300)]
        with tempfile.TemporaryDirectory() as directory, torch.no_grad():
            model.save_pretrained(directory)
            offloaded = lockstep.offload_pretrained(directory, budget=size // 3, device=DEVICE)
            model.to(DEVICE).eval()
            for _ in range(3):
                for batch, found in zip(batches, lockstep.score(offloaded, batches), strict=True):
                    torch.testing.assert_close(found.logits, model(batch).logits)
