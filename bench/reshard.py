"""Plans the weight sync of large models, and measures the planner's time and memory.

    python bench/reshard.py

Each plan is also checked. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from common import BINARY, print_table

TARGET_70B_GB, TARGET_70B_SECONDS, TARGET_OVER_BOUND = 20, 3, 1.25
TARGET_235B_OVER_405B, TARGET_235B_PEAK_BYTES = 5, 1e9

Config = dict[str, int | str]


def llama(layers: int, hidden: int, inner: int, heads: int) -> Config:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    }


def mixture(layers: int, experts: int, hidden: int, inner: int) -> Config:
    """Experts of any size, with Qwen3-235B's attention and vocabulary."""
    return {
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "num_experts": experts,
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    }


MODELS = {
    "Llama-70B": llama(80, 8192, 28672, 64),
    "Llama-405B": llama(126, 16384, 53248, 128),
    "Qwen3-235B": mixture(94, 128, 4096, 1536),
    "DeepSeek-V3's experts": mixture(61, 256, 7168, 2048),
}
COMPARED = "--from fsdp=128 --to tp=8,replicas=16"
CASES = [
    ("Llama-70B", "--from fsdp=8 --to tp=8,replicas=16"),
    ("Llama-70B", "--from fsdp=64 --to tp=8,replicas=16"),
    ("Llama-70B", "--from fsdp=64 --to tp=8,replicas=8 --colocated"),
    ("Llama-405B", COMPARED),
    ("Qwen3-235B", COMPARED),
    ("DeepSeek-V3's experts", "--from fsdp=512 --to tp=8,replicas=64"),
    ("DeepSeek-V3's experts", "--from fsdp=1024 --to tp=8,replicas=16"),
    ("DeepSeek-V3's experts", "--from pp=8,fsdp=2,ep=32 --to ep=8,tp=8,replicas=8"),
]


@dataclass(frozen=True)
class Run:
    summary: dict[str, int]
    seconds: float
    cpu_seconds: float
    peak_bytes: int

    @property
    def over_bound(self) -> float:
        return self.summary["makespan_ns"] / self.summary["lower_bound_ns"]

    def cells(self) -> list[str]:
        return [
            f"{self.summary['busiest_bytes'] / 1e9:.1f}",
            f"{self.summary['bytes'] / 1e9:.1f}",
            f"{self.over_bound:.2f}",
            f"{self.seconds:.2f}",
            f"{self.cpu_seconds:.2f}",
            f"{self.peak_bytes / 1e6:.0f}",
        ]


def plan(config: Path, meshes: str) -> Run:
    command = [BINARY, "reshard", str(config), *meshes.split(), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status != 0:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(json.loads(output), seconds, usage.ru_utime + usage.ru_stime, peak_bytes)


def median_run(model: str, meshes: str, repeats: int) -> Run:
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "config.json")
        config.write_text(json.dumps(MODELS[model]))
        runs = [plan(config, meshes) for _ in range(repeats)]
    assert all(run.summary == runs[0].summary for run in runs)
    return Run(
        runs[0].summary,
        statistics.median(run.seconds for run in runs),
        statistics.median(run.cpu_seconds for run in runs),
        max(run.peak_bytes for run in runs),
    )


def meets_targets(runs: dict[tuple[str, str], Run]) -> bool:
    dense, sparse = runs["Llama-405B", COMPARED], runs["Qwen3-235B", COMPARED]
    return (
        sparse.seconds <= TARGET_235B_OVER_405B * dense.seconds
        and sparse.peak_bytes <= TARGET_235B_PEAK_BYTES
        and all(
            run.summary["busiest_bytes"] <= TARGET_70B_GB * 1e9
            and run.seconds <= TARGET_70B_SECONDS
            and run.over_bound <= TARGET_OVER_BOUND
            for (model, _), run in runs.items()
            if model == "Llama-70B"
        )
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    runs = {case: median_run(*case, repeats) for case in CASES}
    quality = ["GB through the busiest rank", "GB in a broadcast", "Modelled time over the bound"]
    print_table(
        ["Model", "Meshes", *quality, "Seconds to plan", "CPU seconds", "Peak MB"],
        ([model, f"`{meshes}`", *run.cells()] for (model, meshes), run in runs.items()),
    )
    return int(not meets_targets(runs))


if __name__ == "__main__":
    sys.exit(main())
