"""Plans of memory, held against the allocator's own peak."""

import logging
import unittest

import torch
import transformers

import lockstep
from device import DEVICE, ON_GPU
from lockstep._memory import MemoryPlan
from lockstep._memory.meters import bytes_of, measuring

LIMIT, LONGEST, WIDTH = (2**30, 4096, 512) if ON_GPU else (2**25, 256, 64)


def held(model, optimizer):
    if ON_GPU:
        return torch.cuda.memory_allocated()
    state = [value for each in optimizer.state.values() for value in each.values()]
    return 2 * bytes_of(model.parameters(), DEVICE) + bytes_of(state, DEVICE)


class Memory(unittest.TestCase):
    def setUp(self):
        logging.disable()
        self.addCleanup(logging.disable, logging.NOTSET)

    def train_at_every_size(self, attention, memory):
        config = transformers.Qwen3Config(
            vocab_size=WIDTH,
            hidden_size=WIDTH,
            intermediate_size=3 * WIDTH,
            num_hidden_layers=6,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=WIDTH // 4,
        )
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        model.to(DEVICE).train().gradient_checkpointing_enable({"use_reentrant": False})
        optimizer = torch.optim.AdamW(model.parameters())
        longest = LONGEST // 4 if attention == "eager" else LONGEST

        def batch_of(lengths):
            rows = [{"input_ids": torch.randint(1, WIDTH, (length,))} for length in lengths]
            options = {"model": model, "check_isolation": False, "device": DEVICE}
            return lockstep.pack_step(rows, None, **options)[0]

        def backward(batch, weight=1):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
                loss = model(**batch).loss
            (weight * loss).backward()

        plan = MemoryPlan.measure(
            model,
            lambda lengths: backward(batch_of(lengths), 0),
            longest=longest,
            step_tokens=8 * LONGEST,
            memory=memory,
            optimizer=optimizer,
            device=DEVICE,
        )
        optimizer.step()
        peaks = []
        for size in plan.sizes.ranges:
            tokens = min(size.tokens, 16 * LONGEST)
            count = -(-tokens // longest)
            batch, before = batch_of([tokens // count] * count), held(model, optimizer)
            with measuring(DEVICE) as meter, plan.recomputing(batch):
                backward(batch)
                peaks.append(before + meter.peak)
        return plan, max(peaks)

    def test_the_limit_is_used_and_never_exceeded(self):
        for attention in "sdpa", "eager":
            with self.subTest(attention):
                limit = LIMIT + (torch.cuda.memory_allocated() if ON_GPU else 0)
                _, peak = self.train_at_every_size(attention, limit)
                assert limit / 3 < peak <= limit

    def test_the_free_memory_is_the_default_limit(self):
        plan, _ = self.train_at_every_size("sdpa", None)
        assert "no layer is recomputed" in str(plan)
