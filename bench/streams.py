"""A stream's tokens a second beside the bare stream's, and the cost of resuming far into it."""

import itertools
import multiprocessing
import resource
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import common
import datasets
import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import lockstep

SHARDS, ROWS = 40, 2500
MAX_TOKENS = 8192
TIMED_SHARDS = {"text": 3, "input_ids": 20}
NEAR = 300  # steps


def write(directory: Path) -> None:
    """Write stretches of the standard library's source, as text and as tokens."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = "".join(file.read_text() for file in files)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator(source.splitlines(), trainers.BpeTrainer(show_progress=False))
    tokenizer.save(str(directory / "tokenizer.json"))
    sizes = common.log_normal(ROWS, 1200, 1, 16_000)
    starts = np.random.default_rng(0).integers(len(source) - sizes.max(), size=ROWS)
    text = [source[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    tokens = [encoded.ids for encoded in tokenizer.encode_batch(text)]
    for column, values in {"text": text, "input_ids": tokens}.items():
        for kind in "parquet", "json":
            first = directory / f"{column}-0.{kind}"
            getattr(datasets.Dataset.from_dict({column: values}), f"to_{kind}")(first)
            for shard in range(1, SHARDS):
                (directory / f"{column}-{shard}.{kind}").hardlink_to(first)


def open_stream(directory: Path, column: str, kind: str, shuffled: bool, shards: int) -> Any:
    files = [str(directory / f"{column}-{shard}.{kind}") for shard in range(shards)]
    stream = datasets.load_dataset(kind, data_files=files, split="train", streaming=True)
    stream = stream.shuffle(0, buffer_size=10_000) if shuffled else stream
    if column == "input_ids":
        return stream
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))

    def tokenize(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        return {"input_ids": [encoded.ids for encoded in tokenizer.encode_batch(batch["text"])]}

    return stream.map(tokenize, batched=True, remove_columns="text")


def packed(stream: Any) -> lockstep.PackedLoader:
    return lockstep.PackedLoader(stream, MAX_TOKENS, model=None, too_long="split")


def rate(stream: Any, pack: bool) -> float:
    """Return the tokens a second over an epoch, with start-up."""
    begun = time.perf_counter()
    if pack:
        tokens: int = sum(batch["input_ids"].numel() for batch in packed(stream))
    else:
        tokens = sum(len(row["input_ids"]) for row in stream)
    return tokens / (time.perf_counter() - begun)


def resume(source: tuple[Any, ...], state: dict[str, Any]) -> tuple[float, float]:
    """Return the seconds to the first batch, and the peak in MiB after a window and a half."""
    stream, begun = open_stream(*source), time.perf_counter()
    loader = packed(stream)
    loader.load_state_dict(state)
    next(batches := iter(loader))
    seconds = time.perf_counter() - begun
    for _ in itertools.islice(batches, 192):
        pass
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def speeds(directory: Path) -> Iterator[list[object]]:
    for source in itertools.product(["text", "input_ids"], ["parquet", "json"], [False, True]):
        stream = open_stream(directory, *source, TIMED_SHARDS[source[0]])
        pairs = [(rate(stream, True), rate(stream, False)) for _ in range(3)]
        shares = sorted(ours / bare for ours, bare in pairs)
        bare = statistics.median(bare for _, bare in pairs)
        yield [*source, f"{bare / 1e6:.1f}M", f"{shares[0]:.0%} to {shares[-1]:.0%}"]


def resumptions(directory: Path) -> Iterator[list[object]]:
    for kind in "parquet", "json":
        source = directory, "text", kind, True, SHARDS
        loader = packed(open_stream(*source))
        steps = enumerate(itertools.islice(loader, 10 * NEAR), 1)
        states = {step: loader.state_dict() for step, _ in steps if step in (NEAR, 10 * NEAR)}
        for step, state in states.items():
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                seconds, memory = pool.apply(resume, (source, state))
            torch.save(state, directory / "state")
            size = (directory / "state").stat().st_size
            yield [kind, step, f"{seconds:.1f} s", f"{memory:.0f} MiB", f"{size / 1000:.1f} kB"]


def main() -> None:
    datasets.disable_progress_bars()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # or a bare shuffle of Parquet ends 5 s late
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        write(directory := Path(scratch))
        common.print_table(["Column", "Format", "Shuffled", "Bare", "Loader"], speeds(directory))
        header = ["Format", "Step", "First batch", "Peak memory", "State"]
        common.print_table(header, resumptions(directory))


if __name__ == "__main__":
    main()
