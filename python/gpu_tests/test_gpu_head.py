"""The tiled head on the device, with a real vocabulary."""

import copy
import itertools
import logging
import unittest

import torch
import transformers

import kinds
import lockstep
from device import DEVICE, ON_GPU, needs_gpu

VOCABULARY, TOKENS = (151_936, 2048) if ON_GPU else (4096, 384)
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": VOCABULARY}
FAMILIES = {"llama": {}, "gemma2": {"final_logit_softcapping": 2.0}}
# A loss scale, which keeps the plain model's gradient in float16 from underflowing.
SCALE = 2.0**14


def models_and_batch(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    plain = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)
    ids = torch.randint(VOCABULARY, (2, TOKENS), device=DEVICE)
    labels = ids.masked_fill(torch.arange(TOKENS, device=DEVICE) < 9, -100)
    return lockstep.pack_model(copy.deepcopy(plain)), plain, {"input_ids": ids, "labels": labels}


class Head(unittest.TestCase):
    def setUp(self):
        logging.disable()
        self.addCleanup(logging.disable, logging.NOTSET)

    def test_the_loss_and_the_gradient(self):
        dtypes = torch.float32, torch.bfloat16, torch.float16
        for family, dtype in itertools.product(FAMILIES, dtypes):
            with self.subTest(family=family, dtype=dtype):
                *models, batch = models_and_batch(family)
                with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
                    got, want = (model(**batch).loss for model in models)
                (SCALE * (got + want)).backward()
                assert abs(got - want) < 1e-4 * want
                got, want = map(kinds.gradient, models)
                assert (got - want).norm() < max(4 * torch.finfo(dtype).eps, 1e-4) * want.norm()

    def test_log_probs_in_bfloat16(self):
        model, plain, batch = models_and_batch("llama")
        scores = lockstep.log_probs(model.bfloat16(), batch)
        (-scores.sum() / (batch["labels"] != -100).sum()).backward()
        plain.bfloat16()(**batch).loss.backward()
        got, want = kinds.gradient(model).float(), kinds.gradient(plain).float()
        assert (got - want).norm() < 0.03 * want.norm()

    @needs_gpu
    def test_the_peak_is_below_one_copy_of_the_logits(self):
        model, _, batch = models_and_batch("llama")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        assert torch.cuda.max_memory_allocated() - before < 2 * TOKENS * VOCABULARY * 4
