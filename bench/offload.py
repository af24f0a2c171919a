"""Times a 503 MB Llama under lockstep.offload and under accelerate's disk offload. Linux only."""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from common import BINARY, print_table

import lockstep

CONTENDERS = ("accelerate", "lockstep")
PROMPT = torch.arange(1, 9)[None]


def build(layers: int) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig.from_dict(
        {
            "vocab_size": 8192,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_attention_heads": 16,
            "num_hidden_layers": layers,
        }
    )
    return transformers.LlamaForCausalLM(config).eval()


def load(contender: str, directory: Path, budget: int) -> Any:
    transformers.logging.disable_progress_bar()
    if contender == "lockstep":
        return lockstep.offload_pretrained(directory, budget=budget)
    return transformers.AutoModelForCausalLM.from_pretrained(
        directory,
        device_map="auto",
        max_memory={"cpu": budget},
        offload_folder=directory / "offload",
    )


def decode(model: Any, tokens: int) -> Any:
    return model.generate(PROMPT, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)


class PageCache:
    """Keeps a checkpoint in the page cache, or drops it before each call of the model.

    Dropping stands in for a machine with no memory to spare. It leaves alone the pages that are
    mapped, such as accelerate's resident weights, and its own time is not counted.
    """

    def __init__(self, model: Any, directory: Path) -> None:
        self.directory = directory
        self.cold = True
        os.sync()  # dirty pages cannot be dropped
        self.seconds_dropping = 0.0
        model.register_forward_pre_hook(lambda *_: self.drop() if self.cold else None)

    def drop(self) -> None:
        began = time.perf_counter()
        for path in self.files():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.seconds_dropping += time.perf_counter() - began

    def warm(self) -> None:
        self.cold = False
        for path in self.files():
            with path.open("rb") as file:
                while file.read(2**20):
                    pass

    def files(self) -> list[Path]:
        """The checkpoint, and the copies that accelerate makes of weights that it has fused."""
        return [*self.directory.glob("*.safetensors"), *self.directory.glob("offload/*")]

    def clock(self) -> float:
        """Return the time in seconds, leaving out the time spent on dropping the cache."""
        return time.perf_counter() - self.seconds_dropping


@contextlib.contextmanager
def timing_calls(model: Any, cache: PageCache, times: list[float]) -> Iterator[None]:
    """Append each call's duration to ``times``, except the first, whose loads were prefetched."""
    ends: list[float] = []
    with model.register_forward_hook(lambda *_: ends.append(cache.clock())):
        yield
    times += [later - earlier for earlier, later in itertools.pairwise(ends)]


@torch.no_grad()
def speed(scratch: Path, share: int, budget: int, tokens: int, rounds: int) -> list[list[object]]:
    ids = torch.randint(8192, (1, tokens))
    works: dict[str, Callable[[Any], object]] = {
        f"forward, {tokens} tokens": lambda model: [model(ids) for _ in range(3)],
        "decoding, a token": lambda model: decode(model, 4),
    }
    models = {name: load(name, scratch / name, budget) for name in CONTENDERS}
    caches = {name: PageCache(models[name], scratch / name) for name in CONTENDERS}
    for _ in range(4):  # These calls record, plan, and try the page cache once.
        theirs, ours = (model(ids).logits for model in models.values())
        assert torch.equal(theirs, ours)

    rows: list[list[object]] = []
    for state in ("cold", "warm"):
        if state == "warm":
            for cache in caches.values():
                cache.warm()
        for label, work in works.items():
            times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
            for _, name in itertools.product(range(rounds), CONTENDERS):
                with timing_calls(models[name], caches[name], times[name]):
                    work(models[name])
                time.sleep(0.1)  # Let a prefetch end before the other contender's turn.
            slow, fast = (statistics.median(times[name]) for name in CONTENDERS)
            milliseconds = [f"{seconds * 1000:.0f} ms" for seconds in (slow, fast)]
            rows.append([f"{share}%", state, label, *milliseconds, f"{slow / fast:.2f}"])
    return rows


@torch.no_grad()
def scoring(scratch: Path, share: int, budget: int, rounds: int) -> list[object]:
    """Eight short batches, cold. Each model's cache is dropped whenever a batch starts."""
    batches = [{"input_ids": torch.randint(8192, (1, 8)), "use_cache": False} for _ in range(8)]
    models = {name: load(name, scratch / name, budget) for name in CONTENDERS}
    caches = {name: PageCache(models[name], scratch / name) for name in CONTENDERS}
    stats = models["lockstep"].offload_stats
    for _ in range(4):
        before = stats.bytes_read
        for model in models.values():
            model(**batches[0])
    one, before = stats.bytes_read - before, stats.bytes_read

    times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for _ in range(rounds):
        logits = []
        for name, model in models.items():
            began = caches[name].clock()
            outputs = lockstep.score(model, batches)  # accelerate's model runs them in turn.
            times[name].append(caches[name].clock() - began)
            logits.append(torch.cat([output.logits for output in outputs]))
        assert torch.equal(*logits)
    slow, fast = (statistics.median(times[name]) for name in CONTENDERS)
    milliseconds = [f"{seconds * 1000:.0f} ms" for seconds in (slow, fast)]
    passes = (stats.bytes_read - before) / rounds / one
    return [f"{share}%", *milliseconds, f"{slow / fast:.2f}", f"{passes:.2f}"]


def process_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def peak_memory(contender: str, scratch: Path, budget: int) -> int:
    """How far the resident set, anonymous and file-backed, rises from loading to decoding."""
    decode(load(contender, scratch / "small", 2**30), 2)  # brings in the libraries' own pages
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = process_bytes("VmRSS")
    model = load(contender, scratch / contender, budget)
    cache = PageCache(model, scratch / contender)
    decode(model, 4)
    cache.warm()
    decode(model, 3)
    return process_bytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--directory", default=".", help="a directory on the disk to measure, not tmpfs"
    )
    parser.add_argument("--shares", type=int, nargs="+", default=[50, 25], help="budgets, in %%")
    parser.add_argument("--tokens", type=int, default=128, help="length of the forward pass")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--only", choices=["speed", "scoring", "memory"])
    args = parser.parse_args()
    os.environ["LOCKSTEP_BINARY"] = BINARY
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory(dir=args.directory) as directory:
        scratch = Path(directory)
        build(layers=1).save_pretrained(scratch / "small")
        build(layers=8).save_pretrained(scratch / "lockstep")
        shutil.copytree(
            scratch / "lockstep", scratch / "accelerate"
        )  # Each has its own cached pages.
        size = (scratch / "lockstep/model.safetensors").stat().st_size
        budgets = {share: size * share // 100 for share in args.shares}

        if args.only in (None, "speed"):
            rows = (
                row
                for share, budget in budgets.items()
                for row in speed(scratch, share, budget, args.tokens, args.rounds)
            )
            print_table(["Budget", "Cache", "Work", *CONTENDERS, "Times as fast"], rows)
        if args.only in (None, "scoring"):
            rows = (scoring(scratch, *case, args.rounds) for case in budgets.items())
            print_table(["Budget", *CONTENDERS, "Times as fast", "Passes' bytes"], rows)
        if args.only in (None, "memory"):
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:

                def peak(name: str, budget: int) -> str:
                    return f"{pool.apply(peak_memory, (name, scratch, budget)) / budget:.0%}"

                rows = (
                    [f"{share}%", *(peak(name, budget) for name in CONTENDERS)]
                    for share, budget in budgets.items()
                )
                print_table(["Budget", *(f"{name}, peak of budget" for name in CONTENDERS)], rows)


if __name__ == "__main__":
    main()
