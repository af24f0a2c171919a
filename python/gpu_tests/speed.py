"""Prints the speed of the loader and of pack_model beside padded batches. It asserts nothing."""

import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import lockstep
from device import DEVICE, ON_GPU

SCALE = 1 if ON_GPU else 16
BUDGET, LONGEST, SAMPLES = 16384 // SCALE, 4096 // SCALE, 1600 // SCALE


def new_model():
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 32000}
    sizes.update(num_hidden_layers=16, num_attention_heads=16, max_position_embeddings=4096)
    config = LlamaConfig(**{name: size // SCALE for name, size in sizes.items()})
    with DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if ON_GPU else None)


def padded(rows, size_of, keeps_mask=False):
    collate, batches = lockstep.PackedCollator(layout="padded"), []
    while rows:
        size = size_of(rows)
        batches.append(collate(rows[:size]))
        if not keeps_mask:  # causal attention is faster without
            del batches[-1]["attention_mask"]
        rows = rows[size:]
    return batches


def seconds(model, batches):
    batches = [
        {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in b.items()} for b in batches
    ]
    for some in batches[:2], batches:  # the first time is to warm up
        getattr(torch, DEVICE.type).synchronize()
        start = time.perf_counter()
        for batch in some:
            model(**batch).loss.backward()
        getattr(torch, DEVICE.type).synchronize()
    return time.perf_counter() - start


def main():
    draw, model = np.random.default_rng(0), new_model().train()
    lengths = np.clip(draw.lognormal(np.log(LONGEST / 10), 1, SAMPLES), 2, LONGEST).astype(int)
    rows = [draw.integers(model.config.vocab_size, size=length) for length in lengths]
    by_length = sorted(rows, key=len, reverse=True)
    times = {
        "padded": seconds(model, padded(rows, lambda _: BUDGET // LONGEST)),
        "sorted and padded": seconds(model, padded(by_length, lambda r: BUDGET // len(r[0]))),
        "PackedLoader": seconds(model, lockstep.PackedLoader(rows, BUDGET, model=model)),
    }
    masked = padded(rows, lambda _: BUDGET // LONGEST, keeps_mask=True)
    times["pack_model"] = seconds(lockstep.pack_model(new_model().train()), masked)
    print(f"useful tokens a second on {torch.cuda.get_device_name() if ON_GPU else 'a CPU'}:")
    for name, spent in times.items():
        print(f"  {name:18} {lengths.sum() / spent:9,.0f}  {times['padded'] / spent:.2f}x")


if __name__ == "__main__":
    main()
