"""Prints the time and memory of one layer's attention, forward and backward. It asserts nothing.

The time is the median of several passes after two that are not timed. "Kept" is what the forward
pass leaves allocated, its output included. "Peak" is the most that both passes add to the states.
"""

import statistics
import time
from functools import partial

import numpy as np
import torch

from attention_cases import Case, completions
from device import DEVICE, ON_GPU
from lockstep._model.bounds import AttentionWindow

SCALE = 1 if ON_GPU else 64
TIMED_PASSES = 7 if ON_GPU else 1
LLAMA = {"heads": (32, 8), "sizes": (128, 128)}
GPT_OSS = {"heads": (64, 8), "sizes": (64, 64), "feature": "sinks"}
GEMMA = {"heads": (16, 8), "sizes": (256, 256)}
DEEPSEEK = {"heads": (128, 128), "sizes": (192, 128)}


def groups(prompts, prompt, count, completion):
    return completions(prompts, -(-prompt // SCALE), count, -(-completion // SCALE))


def whole(count, length):
    return {"samples": groups(count, length - 1, 1, 1), "shares": False}


def branching(depth, length):
    """Return the samples of a binary tree whose every node has some tokens."""
    turns = (np.arange(2**depth)[:, None] >> np.arange(depth, -1, -1)) & 1
    return turns.repeat(-(-length // SCALE), axis=1).tolist()


def conversation(turns, length):
    """Return a sample for each turn of a conversation, whose later turns omit the reasoning."""
    length = -(-length // SCALE)
    return [[0] * length * turn + [1] * length for turn in range(1, turns + 1)]


CASES = {
    "Llama, 16 x 1,024": LLAMA | whole(16, 1024),
    "Llama, 256 x 64": LLAMA | whole(256, 64),
    "Llama, 8 x (1,024 + 8 x 128)": LLAMA | {"samples": groups(8, 1024, 8, 128)},
    "Llama, 3 x (1,024 + 8 x 512)": LLAMA | {"samples": groups(3, 1024, 8, 512)},
    "Llama, 16 x (128 + 8 x 112)": LLAMA | {"samples": groups(16, 128, 8, 112)},
    "Llama, 8,192 + 16 x 512": LLAMA | {"samples": groups(1, 8192, 16, 512)},
    "Llama, 1,024 + 500 x 24": LLAMA | {"samples": groups(1, 1024, 500, 24)},
    "Llama, tree of 1,023 x 16": LLAMA | {"samples": branching(9, 16)},
    "Llama, 64 turns of 128 + 128": LLAMA | {"samples": conversation(64, 128)},
    "gpt-oss, 4 x 4,096": GPT_OSS | whole(4, 4096),
    "gpt-oss, 2 x (4,096 + 8 x 512)": GPT_OSS | {"samples": groups(2, 4096, 8, 512)},
    "gpt-oss, the same, window 128": GPT_OSS
    | {"samples": groups(2, 4096, 8, 512), "window": AttentionWindow(128, False)},
    "DeepSeek V3, 16 x 1,024": DEEPSEEK | whole(16, 1024),
    "DeepSeek V3, 8 x (1,024 + 8 x 128)": DEEPSEEK | {"samples": groups(8, 1024, 8, 128)},
    "Gemma 3, 16 x 1,024, both ways": GEMMA | whole(16, 1024) | {"has_ranges": True},
    "Gemma 2, 4 x 4,096": GEMMA | whole(4, 4096) | {"feature": "cap"},
    "Gemma 2, 8 x (1,024 + 8 x 128)": GEMMA
    | {"samples": groups(8, 1024, 8, 128), "feature": "cap"},
}


def measure(settings):
    """Return the milliseconds of both passes, and the MiB that are kept and at the peak."""
    torch.manual_seed(0)
    case = Case(**settings, dtype=torch.bfloat16 if ON_GPU else torch.float32, device=DEVICE)
    backward = partial(torch.autograd.grad, inputs=case.inputs)
    gradient, device, times = torch.randn_like(case.attend()), getattr(torch, DEVICE.type), []
    for _ in range(2 + TIMED_PASSES):
        device.synchronize()
        start = time.perf_counter()
        backward(case.attend(), grad_outputs=gradient)
        device.synchronize()
        times.append(time.perf_counter() - start)
    kept = peak = 0
    if ON_GPU:
        device.reset_peak_memory_stats()
        before, output = device.memory_allocated(), case.attend()
        kept = device.memory_allocated() - before
        backward(output, grad_outputs=gradient)
        peak = device.max_memory_allocated() - before
    return 1000 * statistics.median(times[2:]), kept / 2**20, peak / 2**20


if __name__ == "__main__":
    print(f"{'':36}{'ms':>8}{'kept MiB':>10}{'peak MiB':>10}")
    for name, settings in CASES.items():
        print("{:36}{:8.2f}{:10.0f}{:10.0f}".format(name, *measure(settings)), flush=True)
