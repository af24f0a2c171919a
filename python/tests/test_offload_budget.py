"""What the budget of an offloaded model covers, and how it is given."""

import gc
import json
import os

import pytest
import torch
from torch import nn

import lockstep
from offloading import (
    ALL,
    BUDGET,
    HIDDEN,
    WIDTH,
    in_memory,
    linux,
    mappings,
    on_meta,
    save,
    use_every_core,
)


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "model.safetensors")


@pytest.fixture
def model(file):
    return in_memory(file)


def test_a_small_budget_is_told_the_least_that_works(file, model):
    budget, refusals, meta = 1000, [], on_meta()
    for _ in range(3):  # the largest weight is known at once, and the largest step later
        try:
            found = lockstep.offload(meta, file, budget=budget)()
        except ValueError as error:
            refusals.append(str(error))
            budget = int(str(error).split()[-1].replace(",", ""))
            meta = meta if len(refusals) == 1 else on_meta()
    assert "cannot hold blocks.2.0.weight\n" in refusals[0]
    assert "cannot hold blocks.2.0.bias and blocks.2.0.weight\n" in refusals[1]
    assert torch.equal(found, model())
    assert budget < (WIDTH + 1) * 512 * 4 + 3 * os.sysconf("SC_PAGE_SIZE")


def test_a_table_larger_than_the_budget_is_read_by_rows(tmp_path):
    def build():
        return nn.Embedding(1000, 16)

    file = save(tmp_path / "table.safetensors", build)
    offloaded = lockstep.offload(on_meta(build), file, budget=1000)
    indices = torch.tensor([[5, 999, 6], [0, 5, 7]])
    for lookup in (indices, indices.int(), indices[:0], indices[0, 0]):
        assert torch.equal(offloaded(lookup), in_memory(file, build)(lookup))
    assert offloaded.offload_stats.bytes_read == (5 + 5 + 0 + 1) * 16 * 4
    for row in (-1, 1000):
        with pytest.raises(IndexError, match="weight has 1,000 rows, and no row"):
            offloaded(torch.tensor([3, row]))
    with pytest.raises(ValueError, match="a budget of 1,000 bytes cannot hold weight"):
        offloaded.weight.sum()
    assert torch.equal(offloaded.weight.clone(), in_memory(file, build).weight)


@linux
@pytest.mark.parametrize("cores_are_busy", [False, True])
def test_mappings_end_with_their_slots_and_not_with_a_garbage_collection(
    file, monkeypatch, cores_are_busy
):
    if cores_are_busy:
        use_every_core(monkeypatch)
    mapped = []

    def measure(x):
        mapped.append(sum(map(len, mappings(file))))
        return x

    gc.disable()
    try:
        offloaded = lockstep.offload(on_meta(), file, budget=BUDGET)
        for _ in range(4):
            offloaded([item for block in ALL for item in (block, measure)])
    finally:
        gc.enable()
    assert max(mapped) <= BUDGET


def test_a_parameter_in_memory_keeps_its_value_and_trains(file):
    meta = on_meta()
    head = meta.blocks[7][2] = nn.Linear(HIDDEN[7], WIDTH)
    weight, before = head.weight, head.weight.clone()
    lockstep.offload(meta, file, budget=BUDGET)().sum().backward()
    assert head.weight is weight
    assert torch.equal(weight, before)
    assert weight.grad.any()


def test_a_budget_is_a_number_or_a_size(tmp_path):
    """The weight is a 4 GiB hole in its file, so that each refusal repeats the budget in bytes."""
    entry = {"dtype": "F32", "shape": [2**15, 2**15], "data_offsets": [0, 2**32]}
    header, path = json.dumps({"weight": entry}).encode(), tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, path.stat().st_size + 2**32)
    model = nn.Linear(2**15, 2**15, bias=False, device="meta")

    sizes = {"2GiB": 2**31, "500MB": 500_000_000, " 1.5 kib ": 1536, "34.0": 34, "7B": 7}
    sizes |= {2e9: 2 * 10**9, "2Gi": 2**31, "2e+09": 2 * 10**9}
    for budget, count in sizes.items():
        with pytest.raises(ValueError, match=f"a budget of {count:,} bytes cannot hold"):
            lockstep.offload(model, path, budget=budget)
    with pytest.raises(ValueError, match="say 2GiB for powers of 1024, or 2GB"):
        lockstep.offload(model, path, budget="2g")
    for budget in ("", "50%", "1,5GB", "2GiBs", "-1", "0", 0, 0.5, -1, None, float("nan")):
        with pytest.raises(ValueError, match="is not a size"):
            lockstep.offload(model, path, budget=budget)
