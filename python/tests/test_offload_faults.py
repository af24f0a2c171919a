"""An offloaded model under Ctrl-C, threads, forks and changes to its checkpoint."""

import gc
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import lockstep
from offloading import (
    ALL,
    BUDGET,
    drop_from_cache,
    in_memory,
    interrupted,
    linux,
    mappings,
    on_meta,
    planned,
    save,
    use_every_core,
)


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "model.safetensors")


@pytest.fixture
def model(file):
    return in_memory(file)


@pytest.fixture
def offloaded(file):
    return planned(file)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("cores_are_busy", [False, True])
def test_ctrl_c_at_any_point_leaves_the_model_correct(file, model, monkeypatch, cores_are_busy):
    if cores_are_busy:
        use_every_core(monkeypatch)
    offloaded = lockstep.offload(on_meta(), file, budget=600_000)
    order, expected = (0, 2), model((0, 2))
    offloaded(order), offloaded(order)
    for _ in interrupted(lambda: offloaded(order), r"_offload/|_upstream/|/threading\.py"):
        assert torch.equal(offloaded(order), expected)


@linux
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_leaves_no_file_open(file):
    for _ in interrupted(
        lambda: lockstep.offload(on_meta(), file, budget=BUDGET), "_offload/checkpoint/"
    ):
        pass
    gc.collect()
    assert file not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]


def test_threads_share_a_model(offloaded, model):
    calls = [ALL, ALL[::-1], (3, 3, 0)] * 4
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(offloaded, calls), map(model, calls)))


def test_a_deleted_model_leaves_no_thread(file):
    before = set(threading.enumerate())
    offloaded = lockstep.offload(on_meta(), file, budget=BUDGET)
    offloaded()
    (reader,) = set(threading.enumerate()) - before
    del offloaded
    gc.collect()
    assert not reader.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_refused_and_does_not_hang(offloaded):
    if (child := os.fork()) == 0:
        try:
            signal.alarm(20)
            offloaded()
        except RuntimeError as error:
            os._exit(7 if "forked process" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(100_000))


@pytest.mark.parametrize("damage", [cut, overwrite])
@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize(("calls", "cores_are_busy"), [(0, False), (3, False), (3, True)])
def test_a_changed_checkpoint_is_an_error(file, monkeypatch, damage, cold, calls, cores_are_busy):
    if cores_are_busy:
        use_every_core(monkeypatch)
    os.utime(file, (0, 0))  # as the clock may not have ticked since it was written
    offloaded = lockstep.offload(on_meta(), file, budget=BUDGET)
    for _ in range(calls):
        if cold:
            drop_from_cache(file)
        offloaded()
    damage(file)
    for _ in range(2):
        with pytest.raises(OSError, match=r"model\.safetensors was cut or changed"):
            offloaded()


@linux
def test_a_writer_waits_for_the_operator_that_reads_a_mapping(offloaded, file):
    """Otherwise that operator would die of SIGBUS."""
    writers = []

    @torch.library.custom_op("test_offload::slow_sum", mutates_args=())
    def slow_sum(weight: torch.Tensor) -> torch.Tensor:
        if not writers and any(weight.data_ptr() in mapped for mapped in mappings(file)):
            writers.append(subprocess.Popen(["sh", "-c", ': > "$0"', file]))
            with pytest.raises(subprocess.TimeoutExpired):
                writers[0].wait(0.3)
        return weight.sum()

    def read_all():
        for weight in offloaded.parameters():
            slow_sum(weight)
            if writers:
                writers[0].wait()

    if not mappings(file):
        pytest.skip("this file system grants no leases, so nothing is mapped")
    with pytest.raises(OSError, match="was cut or changed"):
        read_all(), read_all()


def test_a_checkpoint_that_is_replaced_or_only_opened_still_serves(offloaded, file, model):
    with open(file, "r+b"):
        assert torch.equal(offloaded(), model())
    save(file.with_name("new"), seed=1).rename(file)
    assert torch.equal(offloaded(), model())
