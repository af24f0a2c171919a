"""Times syncs of a real model, under real AdamW steps, into a stock vLLM server.

    make bench-vllm MODEL=SmolLM2-135M-Instruct

Two FSDP2 ranks keep float32 weights, and the server bfloat16. A slow link is the namespace's
loopback, held to a rate by tc. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from common import print_table
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import spawn
from transformers import AutoModelForCausalLM, AutoTokenizer

from lockstep import WeightSync
from serving import KEY, Client, Server

TARGET_FEWER_BYTES, TARGET_SPEEDUP, TARGET_SLOWDOWN = 30, 5, 1.1
TOKENS = 64  # on each rank in a step
DEFAULT, WHOLE, FROM_DISK = "default", "`deltas=False`", "gather, save and reload"
GIGABIT = "1 Gbit/s"


class Trainer:
    def __init__(self, model: Path, url: str, scratch: Path) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
        mesh = init_device_mesh("cpu", (2,))
        for module in *self.model.model.layers, self.model:
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), foreach=False)
        text = "".join(p.read_text() for p in sorted(Path(__file__).parents[1].glob("docs/*.md")))
        tokens = torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)
        self.batches = iter(tokens.split(TOKENS)[dist.get_rank() :: 2])
        self.server, self.scratch = Client(url), scratch

    def step(self, rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = rate
        tokens = next(self.batches)[None]
        self.model(input_ids=tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def sync(self, deltas: bool | None) -> Callable[[], int]:
        sync = WeightSync(send=self.model, to=self.server.url, api_key=KEY, deltas=deltas)

        def run() -> int:
            sync.run()
            return sync.bytes_sent

        return run

    def from_disk(self) -> int:
        """What vLLM itself offers where there is no NCCL."""
        state = {name: p.bfloat16().full_tensor() for name, p in self.model.named_parameters()}
        if dist.get_rank() == 0:
            save_file(state, self.scratch / "model.safetensors")
            self.server.ask("/pause?mode=keep&clear_cache=true", {})
            self.server.ask("/collective_rpc", {"method": "reload_weights"})
            self.server.ask("/resume", {})
        return sum(tensor.nbytes for tensor in state.values())

    def measure(self, sync: Callable[[], int], rate: float, link: str, runs: int) -> list[Any]:
        """Return the seconds and the bytes of each sync."""
        results = []
        for _ in range(runs):
            self.step(rate)
            with held(link):
                start = time.perf_counter()
                sent = sync()
                dist.barrier()
                results.append((time.perf_counter() - start, sent))
        return results

    def checksums(self) -> Any:
        return self.server.ask("/weight_checker", {"action": "checksum"})


@contextlib.contextmanager
def held(link: str) -> Iterator[None]:
    def tc(command: str) -> None:
        if link == GIGABIT and dist.get_rank() == 0:
            subprocess.run(["tc", "qdisc", *command.split()], check=True)
        dist.barrier()

    tc("add dev lo root tbf rate 1gbit burst 1mb latency 50ms")
    yield
    tc("del dev lo root")


def train(rank: int, options: argparse.Namespace, url: str, scratch: Path) -> None:
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    trainer, results = Trainer(options.model, url, scratch), []
    long = trainer.measure(trainer.sync(None), 1e-6, GIGABIT, options.syncs)
    patched = trainer.checksums()
    trainer.sync(False)()
    assert patched == trainer.checksums(), "the deltas gave other bits than a whole sync"
    results.append((1e-6, GIGABIT, DEFAULT, long))
    for rate, link in (1e-6, GIGABIT), (1e-6, "loopback"), (1e-4, GIGABIT), (1e-4, "loopback"):
        for way in WHOLE, DEFAULT, FROM_DISK:
            done = (rate, link, way) == (1e-6, GIGABIT, DEFAULT)
            if not done and (way != FROM_DISK or link != GIGABIT):
                deltas = None if way == DEFAULT else False
                sync = trainer.from_disk if way == FROM_DISK else trainer.sync(deltas)
                results.append(
                    (rate, link, way, trainer.measure(sync, rate, link, options.repeats + 1))
                )
    if rank == 0:
        (scratch / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def report(results: list[Any]) -> bool:
    medians = {(*case,): statistics.median(s for s, _ in runs[1:]) for *case, runs in results}
    rows, met = [], True
    for rate, link, way, runs in sorted(results):
        seconds, sent = zip(*runs[1:], strict=True)
        speedup = medians[rate, link, WHOLE] / medians[rate, link, way]
        spread = f"{1000 * min(seconds):,.0f} to {1000 * max(seconds):,.0f}"
        times = f"{1000 * medians[rate, link, way]:,.0f} ({spread})"
        rows.append(
            [
                f"{rate:g}",
                link,
                way,
                f"{statistics.median(sent) / 1e6:.1f}",
                times,
                f"{speedup:.2f}",
            ]
        )
        if way == DEFAULT:
            met &= speedup >= (
                TARGET_SPEEDUP if (rate, link) == (1e-6, GIGABIT) else 1 / TARGET_SLOWDOWN
            )
    print_table(["Learning rate", "Link", "Sync", "MB", "Median ms and range", "Speed-up"], rows)
    seconds, sent = zip(*results[0][-1], strict=True)
    fewer = sent[0] * len(sent) / sum(sent)
    print(f"All {len(sent)} sent {fewer:.0f} times fewer bytes; the first took {seconds[0]:.1f} s")
    return met and fewer >= TARGET_FEWER_BYTES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a directory with a Llama in one safetensors file")
    parser.add_argument("--syncs", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(shutil.copytree(options.model, f"{directory}/model"))
        with contextlib.closing(Server(scratch, "--dtype=bfloat16")) as server:
            spawn(train, (options, server.wait().url, scratch), nprocs=2)
        return int(not report(json.loads((scratch / "results.json").read_text())))


if __name__ == "__main__":
    sys.exit(main())
