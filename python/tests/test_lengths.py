"""`lockstep lengths` on files from the real writers, and against the real `load_dataset`."""

import datetime
import decimal
import inspect
import itertools
import json
import os
import re
import subprocess
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet import encryption

BINARY = os.environ.get("LOCKSTEP_BINARY", Path(__file__).parents[2] / "bin" / "lockstep")

RNG = np.random.default_rng(0)
LENGTHS = [0, 1, 900, *RNG.integers(0, 60, 297).tolist()]
TOKENS = [RNG.integers(0, 50_000, length).tolist() for length in LENGTHS]


def run(*args) -> subprocess.CompletedProcess:
    return subprocess.run([BINARY, "lengths", *args], capture_output=True, text=True, check=False)


def lengths(*args) -> list[int]:
    done = run(*args)
    assert done.returncode == 0, done.stderr
    return [int(line) for line in done.stdout.split()]


def refusal(*args) -> str:
    done = run(*args)
    assert (done.returncode, done.stdout) == (1, "")
    assert "\nhint: " in done.stderr
    return done.stderr


@pytest.fixture
def loaded(tmp_path_factory):
    """Return a function that gives the lengths of the rows that `load_dataset` finds."""

    def load(path, split="train", **options):
        cache = str(tmp_path_factory.mktemp("cache"))
        rows = datasets.load_dataset(str(path), split=split, cache_dir=cache, **options)
        return [len(ids) for ids in rows["input_ids"]]

    return load


def padded(width=900, side="right"):
    """Return TOKENS padded to one width, and their masks."""

    def pad(row):
        padding = [0] * (width - len(row))
        return row + padding if side == "right" else padding + row

    return [pad(row) for row in TOKENS], [pad([1] * length) for length in LENGTHS]


def write_stream(table, path, **options):
    with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as out:
        out.write_table(table, max_chunksize=37)


def parquet(**options):
    return lambda table, path: pq.write_table(table, path, **options)


WRITERS = {
    **{
        f"parquet-{codec}-v{version}": parquet(compression=codec, data_page_version=version)
        for codec in ("none", "snappy", "gzip", "brotli", "zstd", "lz4")
        for version in ("1.0", "2.0")
    },
    "parquet-plain": parquet(use_dictionary=False),
    "parquet-plain-v2": parquet(use_dictionary=False, data_page_version="2.0"),
    "parquet-small": parquet(data_page_size=64, write_batch_size=7, row_group_size=41),
    "parquet-full-dictionary": parquet(dictionary_pagesize_limit=64, write_batch_size=50),
    "parquet-checksums": parquet(write_page_checksum=True, write_page_index=True),
    "parquet-1.0": parquet(version="1.0", use_compliant_nested_type=False),
    "stream": write_stream,
    "stream-lz4": lambda table, path: write_stream(table, path, compression="lz4"),
    "stream-zstd": lambda table, path: write_stream(table, path, compression="zstd"),
    "feather": lambda table, path: pyarrow.feather.write_feather(table, path, chunksize=100),
}


@pytest.fixture(params=WRITERS)
def saved(request, tmp_path):
    """Return a function that saves columns in one of the columnar formats."""

    def save(**columns):
        path = tmp_path / "data"
        WRITERS[request.param](pa.table(columns), path)
        return path

    return save


def test_list_types(saved):
    for kind, item in itertools.product((pa.list_, pa.large_list), ("uint16", "int64", "double")):
        assert lengths(saved(input_ids=pa.array(TOKENS, kind(pa.type_for_alias(item))))) == LENGTHS


def test_number_types(saved):
    for kind in ("int16", "uint16", "int32", "uint32", "int64", "uint64", "float", "double"):
        assert lengths(saved(length=pa.array(LENGTHS, kind))) == LENGTHS
    assert lengths(saved(length=pa.array(LENGTHS).dictionary_encode())) == LENGTHS


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_count_by_their_mask(saved, side):
    ids, mask = padded(side=side)
    for item, size in (("int8", -1), ("int64", 900), ("bool", -1), ("float", 900)):
        path = saved(
            input_ids=pa.array(ids, pa.list_(pa.int32(), size)),
            attention_mask=pa.array(mask).cast(pa.list_(pa.type_for_alias(item), size)),
        )
        assert lengths(path) == LENGTHS


def test_columns_of_other_types_are_passed_over(saved):
    others = {
        "text": "a string of more than twelve bytes",
        "nothing": None,
        "flag": True,
        "day": datetime.date(2020, 1, 1),
        "price": decimal.Decimal("1.5"),
        "meta": {"input_ids": [1], "more": {"deep": ["x"]}},
        "messages": [{"role": "user", "content": "hi"}],
        "grid": [[1, 2], [3]],
    }
    rows = len(LENGTHS)
    columns = {name: pa.array([value] * rows) for name, value in others.items()}
    columns["category"] = columns["text"].dictionary_encode()
    columns["view"] = columns["text"].cast(pa.string_view())
    columns["digest"] = pa.array([b"abcd"] * rows, pa.binary(4))
    columns["pairs"] = pa.array([[("a", 1)]] * rows, pa.map_(pa.string(), pa.int8()))
    assert lengths(saved(**columns, input_ids=TOKENS)) == LENGTHS


@pytest.mark.parametrize("kind", [pa.list_view, pa.large_list_view])
def test_arrow_list_views(tmp_path, kind):
    ids, mask = (pa.array(column, kind(pa.int32())) for column in padded())
    write_stream(pa.table({"input_ids": ids, "attention_mask": mask}), tmp_path / "data")
    assert lengths(tmp_path / "data") == LENGTHS


def test_decimal_lengths(saved):
    for kind in (pa.decimal128(38, 0), pa.decimal128(18, 3), pa.decimal256(50, 10)):
        assert lengths(saved(length=pa.array(LENGTHS, kind))) == LENGTHS
    for bad, cause in (("2.5", "2.5 is not a whole number"), ("-3.0", "-3 is negative")):
        assert f"row 0: length {cause}" in refusal(saved(length=[decimal.Decimal(bad)]))


def test_decimals_stored_as_integers(tmp_path):
    for digits in (9, 18):
        table = pa.table({"length": pa.array(LENGTHS, pa.int16()).cast(pa.decimal128(digits, 3))})
        pq.write_table(table, tmp_path / "data", store_decimal_as_integer=True)
        assert lengths(tmp_path / "data") == LENGTHS


class Keys(encryption.KmsClient):
    def wrap_key(self, key, master):
        return key.hex()


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_encrypted_parquet_is_named(tmp_path, plaintext_footer):
    settings = encryption.EncryptionConfiguration(
        "footer", column_keys={"column": ["length"]}, plaintext_footer=plaintext_footer
    )
    keys = encryption.CryptoFactory(lambda _: Keys()).file_encryption_properties(
        encryption.KmsConnectionConfig(), settings
    )
    pq.write_table(pa.table({"length": LENGTHS}), tmp_path / "data", encryption_properties=keys)
    assert "the Parquet file is encrypted" in refusal(tmp_path / "data")


def test_an_npy_of_tokens_is_told_from_lengths(tmp_path):
    def warns(numbers):
        np.save(tmp_path / "data.npy", numbers)
        return "as token ids do" in run(tmp_path / "data.npy").stderr

    ids = {}
    words = re.findall(r"\w+|\S", inspect.getsource(subprocess))
    assert warns([ids.setdefault(word, len(ids) * 7919 % 50021) for word in words])
    drawn = RNG.lognormal(5, 1, 20_000).astype(int)
    for numbers in (drawn, np.sort(drawn), drawn.repeat(4), np.tile(drawn[:500], 9), drawn % 9):
        assert not warns(numbers)


def test_arrow_only_types_are_passed_over(tmp_path):
    kinds = pa.array([0, 1], pa.int8())
    members = [pa.array([1, 2]), pa.array(["a", "b"])]
    columns = {
        "sparse": pa.UnionArray.from_sparse(kinds, members),
        "dense": pa.UnionArray.from_dense(kinds, pa.array([0, 0], pa.int32()), members),
        "runs": pa.RunEndEncodedArray.from_arrays([2], ["x"]),
        "views": pa.array([[1], [2, 3]], pa.list_view(pa.int8())),
        "input_ids": [[5, 6, 7], [8]],
    }
    write_stream(pa.table(columns), tmp_path / "data")
    assert lengths(tmp_path / "data") == [3, 1]


@pytest.mark.parametrize("encoding", ["DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"])
@pytest.mark.parametrize("kind", ["int32", "int64"])
def test_parquet_integer_encodings(tmp_path, encoding, kind):
    ids, mask = padded()
    columns = {
        "input_ids": ids,
        "attention_mask": pa.array(mask, pa.list_(pa.type_for_alias(kind))),
        "n": pa.array(LENGTHS, kind),
    }
    path = tmp_path / "data.parquet"
    pq.write_table(pa.table(columns), path, use_dictionary=False, column_encoding=encoding)
    assert lengths(path) == lengths(path, "--column", "n") == LENGTHS


def test_faults_name_their_row(saved):
    assert 'row 250: column "input_ids" holds null' in refusal(
        saved(input_ids=[*TOKENS[:250], None, [1]])
    )
    assert "row 300: length -4 is negative" in refusal(saved(length=[*LENGTHS, -4]))
    assert "nested lists" in refusal(saved(input_ids=[[[1, 2, 3]]]))
    assert "a list of strings, not token ids" in refusal(saved(tokens=[["a", "b"]]))
    assert "a list of records" in refusal(saved(chat=[[{"a": "b"}]]), "--column", "chat")
    assert "tokenize the data first" in refusal(saved(text=["some words"]))


def test_null_items_are_tokens(saved):
    assert lengths(saved(input_ids=[[4, None, 5], [None], []])) == [3, 1, 0]


@pytest.mark.parametrize("dtype", ["<i2", ">i2", "<u2", "<i4", ">i4", "<u4", "<i8", ">u8", "<f8"])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy(tmp_path, dtype, version):
    with (tmp_path / "data.npy").open("wb") as file:
        np.lib.format.write_array(file, np.array(LENGTHS, dtype), version)
    assert lengths(tmp_path / "data.npy") == LENGTHS


def test_savetxt(tmp_path):
    np.savetxt(tmp_path / "data.txt", LENGTHS, header="tokens in each sample")
    assert lengths(tmp_path / "data.txt") == LENGTHS


@pytest.mark.parametrize(
    ("method", "name", "options"),
    [
        ("to_json", "data.jsonl", {}),
        ("to_json", "data.jsonl.gz", {"compression": "gzip"}),
        ("to_json", "data.jsonl.bz2", {"compression": "bz2"}),
        ("to_json", "data.json", {"lines": False}),
        ("to_csv", "data.csv", {}),
        ("to_csv", "data.tsv", {"sep": "\t"}),
        ("to_parquet", "data.parquet", {}),
    ],
)
def test_exports(tmp_path, method, name, options):
    ids, mask = padded(side="left")
    text = ['a "quoted", \\ line\nand é'] * len(ids)
    rows = datasets.Dataset.from_dict({"text": text, "input_ids": ids, "attention_mask": mask})
    getattr(rows, method)(str(tmp_path / name), **options)
    assert lengths(tmp_path / name) == LENGTHS


def test_csv_export_that_abbreviates(tmp_path):
    rows = datasets.Dataset.from_dict({"input_ids": [[1], list(range(1500))], "length": [1, 1500]})
    rows.to_csv(tmp_path / "data.csv")
    assert 'data.csv:3: the list in column "input_ids" is abbreviated' in refusal(tmp_path)
    assert lengths(tmp_path, "--column", "length") == [1, 1500]


def test_save_to_disk(tmp_path):
    rows = datasets.Dataset.from_dict({"input_ids": TOKENS})
    splits = rows.train_test_split(test_size=50, seed=0)
    splits.save_to_disk(tmp_path, num_shards={"train": 12, "test": 1})
    reloaded = datasets.load_from_disk(tmp_path)
    reloaded.map(lambda row: {"input_ids": row["input_ids"][:1]})
    assert list(tmp_path.glob("train/cache-*.arrow"))

    train, test = ([len(ids) for ids in reloaded[name]["input_ids"]] for name in ("train", "test"))
    assert lengths(tmp_path) == lengths(tmp_path / "train") == train
    assert lengths(tmp_path, "--split", "test") == test


def write_files(directory: Path, names: list[str]) -> None:
    """Give each file rows whose lengths no other file has, so that any order shows."""
    for i, name in enumerate(names):
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = [{"input_ids": [7] * (2 * i + extra)} for extra in (1, 2)]
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        else:
            path.write_text("\n\n".join(map(json.dumps, rows)))


FOLDERS = {
    "no splits": ["b.jsonl", "a/z.jsonl", "a-b.jsonl", "B.jsonl", "p10.jsonl", "p2.json"],
    "ignored": ["a.jsonl", ".hidden.jsonl", ".git/b.jsonl", "__old/c.jsonl", "config.json"],
    "file names": ["x_train.jsonl", "train2.jsonl", "training.jsonl", "test.jsonl", "dev.jsonl"],
    "lookalikes": ["train.jsonl", "retrain.jsonl", "Train_b.jsonl", "my-eval.jsonl"],
    "directory names": ["train/b.jsonl", "a_train/a.jsonl", "train/c/test.jsonl", "test1/a.jsonl"],
    "hub shards": [
        "data/train_sft-00001-of-00002.parquet",
        "data/train_sft-00000-of-00002.parquet",
        "data/train-00000-of-00001-1a2b.parquet",
        "data/test-00000-of-00001.parquet",
        "train.parquet",
    ],
}


@pytest.mark.parametrize("layout", FOLDERS)
def test_directories_give_the_rows_of_load_dataset(tmp_path, tmp_path_factory, layout):
    write_files(tmp_path, FOLDERS[layout])
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n# A dataset\n")
    cache = str(tmp_path_factory.mktemp("cache"))
    for split, rows in datasets.load_dataset(str(tmp_path), cache_dir=cache).items():
        assert lengths(tmp_path, "--split", split) == [len(ids) for ids in rows["input_ids"]]


@pytest.mark.parametrize(
    "configs",
    [
        "- {config_name: default, data_files: [{split: train, path: [b/*, a/t*]}]}",
        "- {config_name: only, data_files: 'a/*.jsonl'}",
        "- {config_name: a, data_dir: a}\n- {config_name: b, data_dir: b, default: true}",
        "- {config_name: a, data_files: [a/*]}\n- {config_name: default, data_files: [b/**]}",
    ],
)
def test_the_card_chooses_the_files(tmp_path, loaded, configs):
    write_files(tmp_path, ["a/train.jsonl", "a/test.jsonl", "b/1.jsonl", "b/0.jsonl"])
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{configs}\n---\n")
    assert lengths(tmp_path) == loaded(tmp_path)


@pytest.mark.parametrize("patterns", [["**/*.jsonl"], ["p*", "a/*"], ["b.jsonl", "B.jsonl"]])
def test_globs_give_the_rows_of_load_dataset(tmp_path, loaded, patterns):
    write_files(tmp_path, [*FOLDERS["no splits"], ".hidden.jsonl"])
    paths = [str(tmp_path / pattern) for pattern in patterns]
    assert lengths(*paths) == loaded("json", data_files=paths)


def test_csv_rows_are_those_of_load_dataset(tmp_path):
    path = tmp_path / "data.csv"
    path.write_bytes(b'text,length\r\n"two\r\n\r\nlines",5\r\n\r\n  \r\n,6\r\n"a ""b"", c",7')
    rows = datasets.load_dataset("csv", data_files=str(path), cache_dir=str(tmp_path / "cache"))
    assert lengths(path) == list(rows["train"]["length"]) == [5, 6, 7]


def test_an_empty_csv_row_that_load_dataset_counts_is_refused(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("id,length\na,5\n,\nb,6\n")
    rows = datasets.load_dataset("csv", data_files=str(path), cache_dir=str(tmp_path / "cache"))
    assert list(rows["train"]["length"]) == [5, None, 6]
    assert "follows one of empty cells, on line 3" in refusal(path)
