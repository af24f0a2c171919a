"""Time `lockstep lengths` beside pyarrow, on the same files in the same run.

Lockstep's time is that of the whole process, printing included. pyarrow's leaves out starting
Python and importing it. Both may use every core, the files are in the page cache, and the best
of several runs counts. The two must agree on every length.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

BINARY = os.environ.get("LOCKSTEP_BINARY", Path(__file__).parents[1] / "bin" / "lockstep")
VOCABULARY = 50_000


def make_table(rows: int, median: int) -> pa.Table:
    """Return what a tokenizer leaves: log-normal lengths of Zipf-distributed ids, and a mask."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(median), 1.0, rows).astype(np.int32) + 1
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    ranks = (VOCABULARY ** rng.random(offsets[-1])).astype(np.int32) - 1
    ids = rng.permutation(VOCABULARY).astype(np.int32)[ranks]
    return pa.table(
        {
            "input_ids": pa.ListArray.from_arrays(offsets, ids),
            "attention_mask": pa.ListArray.from_arrays(offsets, np.ones(len(ids), np.int8)),
        }
    )


def write_jsonl(table: pa.Table, path: Path) -> None:
    with path.open("w") as file:
        for batch in table.to_batches(1000):
            file.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())


def write_arrow(table: pa.Table, path: Path) -> None:
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)


def read_parquet(path: Path) -> pa.Table:
    return pq.read_table(path, columns=["input_ids"])


def read_arrow(path: Path) -> pa.Table:
    return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()


# pyarrow counts input_ids alone, while Lockstep also reads every mask that it is given.
CASES = {
    "JSON Lines": (write_jsonl, pyarrow.json.read_json),
    "Parquet, snappy": (partial(pq.write_table, row_group_size=10_000), read_parquet),
    "Parquet, snappy, one row group": (pq.write_table, read_parquet),
    "Parquet, snappy, no dictionary": (
        partial(pq.write_table, row_group_size=10_000, use_dictionary=False),
        read_parquet,
    ),
    "Parquet, zstd": (
        partial(pq.write_table, row_group_size=10_000, compression="zstd"),
        read_parquet,
    ),
    "Arrow": (write_arrow, read_arrow),
}


def with_pyarrow(read: Callable[[Path], pa.Table], path: Path) -> np.ndarray:
    return np.asarray(pc.list_value_length(read(path)["input_ids"]))


def with_lockstep(path: Path) -> bytes:
    return subprocess.run([BINARY, "lengths", path], stdout=subprocess.PIPE, check=True).stdout


def best_time(run: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return min(times), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--median", type=int, default=400, help="median tokens a row")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    table = make_table(args.rows, args.median)
    tokens = pc.sum(pc.list_value_length(table["input_ids"])).as_py()
    print(
        f"{args.rows:,} rows, {tokens:,} tokens, {os.cpu_count()} cores, pyarrow {pa.__version__}"
    )
    print("\n| Format | Mask | MB | pyarrow, s | Lockstep, s | Times as fast |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data")
        for name, (write, read) in CASES.items():
            for mask, data in (("no", table.select(["input_ids"])), ("yes", table)):
                write(data, path)
                theirs, expected = best_time(partial(with_pyarrow, read, path), args.repeats)
                ours, printed = best_time(partial(with_lockstep, path), args.repeats)
                if not np.array_equal(np.array(printed.split(), np.int32), expected):
                    sys.exit(f"{name}: Lockstep and pyarrow disagree")
                size = path.stat().st_size / 1e6
                figures = f"{size:.0f} | {theirs:.3f} | {ours:.3f} | {theirs / ours:.2f}"
                print(f"| {name} | {mask} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
