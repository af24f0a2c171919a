"""Times a 503 MB Llama under lockstep.offload and under accelerate's disk offload. Linux only.

It also times score beside a plain loop, and 4-bit decoding beside the same model in memory.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from common import BINARY, print_table
from huggingface_hub import snapshot_download

import lockstep

CONTENDERS = ("accelerate", "lockstep")
PROMPT = torch.arange(1, 9)[None]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build(layers: int, width: int = 1024) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig.from_dict(
        {
            "vocab_size": 8192,
            "hidden_size": width,
            "intermediate_size": 3 * width,
            "num_attention_heads": width // 64,
            "num_hidden_layers": layers,
        }
    )
    return transformers.LlamaForCausalLM(config).eval()


def download(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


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


def median_seconds(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Time some functions in turns, after two calls of each that record and plan."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _, (name, work) in itertools.product(range(2 + rounds), works.items()):
        began = time.perf_counter()
        work()
        times[name].append(time.perf_counter() - began)
    return {name: statistics.median(each[2:]) for name, each in times.items()}


def size_on_disk(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.glob("*.safetensors"))


@torch.no_grad()
def warm_scoring(label: str, directory: Path, share: int, rounds: int) -> list[object]:
    """Eight short batches, warm, with score and in a plain loop over the same offloaded model."""
    batches = [{"input_ids": torch.randint(8192, (1, 8)), "use_cache": False} for _ in range(8)]
    model = load("lockstep", directory, size_on_disk(directory) * share // 100)
    PageCache(model, directory).warm()
    works = {
        "loop": lambda: [model(**batch).logits for batch in batches],
        "score": lambda: [output.logits for output in lockstep.score(model, batches)],
    }
    assert all(map(torch.equal, works["loop"](), works["score"]()))
    slow, fast = median_seconds(works, rounds).values()
    milliseconds = [f"{seconds * 1000:.0f} ms" for seconds in (slow, fast)]
    return [label, f"{share}%", *milliseconds, f"{slow / fast:.2f}"]


def four_bits(source: Path, directory: Path, rounds: int) -> Iterator[list[object]]:
    """Decode in NF4, warm. The output head, which is not quantized, is half of the checkpoint."""
    scheme = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype="bfloat16",
        bnb_4bit_use_double_quant=True,
    )
    from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
    from_pretrained(source, quantization_config=scheme).save_pretrained(directory)
    models = {"in memory": from_pretrained(directory)}
    for share in (300, 75, 55):
        models[f"{share}%"] = load("lockstep", directory, size_on_disk(directory) * share // 100)
    with torch.no_grad():
        expected, *found = (model(PROMPT).logits for model in models.values())
    assert all(torch.equal(logits, expected) for logits in found)
    tokens = 16
    works = {name: functools.partial(decode, model, tokens) for name, model in models.items()}
    times = median_seconds(works, rounds)
    for name, seconds in times.items():
        yield [name, f"{seconds / tokens * 1000:.0f} ms", f"{seconds / times['in memory']:.2f}"]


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
    parser.add_argument("--only", choices=["speed", "scoring", "warm-scoring", "4-bit", "memory"])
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
        if args.only in (None, "warm-scoring"):
            build(layers=8, width=256).save_pretrained(scratch / "narrow")
            models = {"Llama, 44 MB": scratch / "narrow", "SmolLM2-135M": download(SMALL_MODEL)}
            rows = (
                warm_scoring(label, path, share, args.rounds)
                for label, path in models.items()
                for share in args.shares
            )
            print_table(["Model", "Budget", "Plain loop", "score", "Times as fast"], rows)
        if args.only in (None, "4-bit"):
            table = four_bits(download(SMALL_MODEL), scratch / "4-bit", args.rounds)
            print_table(["Budget", "A token", "Times as long as in memory"], table)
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
