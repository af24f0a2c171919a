"""Measured time of verl's passes under the plug-in, beside stock verl at its best settings.

Each prompt has 1,024 tokens and eight completions of 128. verl's training worker runs the passes
on the CPU, under FSDP2 and in float32. Stock verl removes padding, and has an imitation of flash
attention that gives each sample to PyTorch's fused kernel, so it scores no pair of tokens in vain.
Its settings are tried in turn, and each pass is compared with the setting that was fastest for that
pass. Neither side recomputes activations. The first run of each pass is not timed, since Lockstep
checks the model in it. make bench-verl runs this script in verl's environment.
"""

import argparse
import importlib
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import common
import numpy as np
import torch
import torch.distributed as dist
import transformers

import verl_on_cpu  # noqa: F401

# isort: split
from verl_workers import Rollout, actor_loss, make_worker, nested_data, with_options

PROMPT_TOKENS, COMPLETIONS, COMPLETION_TOKENS = 1024, 8, 128
SAMPLE_TOKENS = PROMPT_TOKENS + COMPLETION_TOKENS
CONFIG = transformers.Qwen3Config(
    vocab_size=8192,
    hidden_size=256,
    intermediate_size=768,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    tie_word_embeddings=True,  # Under FSDP2, verl's fused head fails without this.
)
FUSED = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}}
# Each setting has a name, a budget of tokens, and options for the model. verl's fused head stays
# on the model's class once it has been used, so the settings that have it come last.
Setting = tuple[str, int, dict[str, Any]]
STOCK: list[Setting] = [
    ("1 sample a batch", SAMPLE_TOKENS, {}),
    ("4 samples a batch", 4 * SAMPLE_TOKENS, {}),
    ("1 sample a batch, fused head", SAMPLE_TOKENS, FUSED),
    ("4 samples a batch, fused head", 4 * SAMPLE_TOKENS, FUSED),
]
LOCKSTEP: Setting = "Lockstep", 2 * SAMPLE_TOKENS, {}


def make_data(prompts: int) -> Any:
    generator = torch.Generator().manual_seed(0)

    def tokens(count: int) -> list[int]:
        return torch.randint(CONFIG.vocab_size, (count,), generator=generator).tolist()

    shared = [tokens(PROMPT_TOKENS) for _ in range(prompts)]
    rollouts = [Rollout(p, tokens(COMPLETION_TOKENS)) for p in shared for _ in range(COMPLETIONS)]
    ones = torch.ones(len(rollouts), COMPLETION_TOKENS)
    columns = {
        "response_mask": ones.long(),
        "advantages": ones * torch.randn(len(rollouts), 1, generator=generator),
        "old_log_probs": ones * -np.log(CONFIG.vocab_size),
    }
    data = nested_data(rollouts, **{name: list(rows) for name, rows in columns.items()})
    return with_options(data, temperature=1.0, global_batch_size=len(rollouts))


def measure(
    path: Path, data: Any, setting: Setting, repeats: int
) -> tuple[dict[str, float], torch.Tensor]:
    """Return the fastest time of each pass, and the change of the weights in all the updates."""
    _, budget, model = setting
    worker = make_worker(path, model={"enable_gradient_checkpointing": False, **model})
    worker.set_loss_fn(actor_loss())
    options = partial(with_options, data, use_dynamic_bsz=True, max_token_len_per_gpu=budget)
    passes = {
        "Old log-probabilities, with entropy": lambda: worker.infer_batch(
            options(compute_loss=False, calculate_entropy=True)
        ),
        "Reference log-probabilities": lambda: worker.infer_batch(options(compute_loss=False)),
        "Update": lambda: worker.train_mini_batch(options(num_mini_batch=1)),
    }

    def weights() -> torch.Tensor:
        state = worker.engine.module.state_dict()
        return torch.cat([weight.full_tensor().flatten() for weight in state.values()])

    def seconds(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    before = weights()
    times = {name: [seconds(run) for _ in range(1 + repeats)] for name, run in passes.items()}
    return {name: min(each[1:]) for name, each in times.items()}, weights() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")

    with tempfile.TemporaryDirectory() as scratch:
        torch.manual_seed(0)
        transformers.Qwen3ForCausalLM(CONFIG).save_pretrained(scratch)
        data, forward = make_data(args.prompts), transformers.Qwen3ForCausalLM.forward
        run = partial(measure, Path(scratch), data, repeats=args.repeats)
        stock = {setting[0]: run(setting) for setting in STOCK}
        transformers.Qwen3ForCausalLM.forward = forward  # type: ignore[method-assign]
        importlib.import_module("lockstep.verl")
        times, update = run(LOCKSTEP)
    dist.destroy_process_group()

    def row(name: str) -> list[str]:
        best, setting = min((seconds[name], setting) for setting, (seconds, _) in stock.items())
        return [
            name,
            setting,
            f"{best:.2f} s",
            f"{times[name]:.2f} s",
            f"{best / times[name]:.1f}x",
        ]

    header = ["Pass", "Stock verl's best setting", "Stock verl", "Lockstep", "Speed-up"]
    common.print_table(header, map(row, times))
    expected = stock[STOCK[0][0]][1]
    print(f"The updates differ by {(update - expected).norm() / expected.norm():.0e}.")


if __name__ == "__main__":
    main()
