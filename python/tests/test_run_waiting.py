"""``lockstep run`` says who real ranks wait for."""

import json
import sys

import pytest

from launching import lockstep

SCRIPT = """\
import ctypes, os, signal, sys, time, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
{before}
dist.init_process_group("gloo", timeout=__import__("datetime").timedelta(seconds={timeout}))
pair, value = dist.new_group([1, 2]), torch.ones(4)
for step in range(30):
    {fault}
    if rank: dist.all_reduce(value, group=pair)
    dist.all_reduce(value)
dist.destroy_process_group(), time.sleep(0.5)
"""


def run(directory, script, *flags, status):
    (directory / "train.py").write_text(script)
    flags = ["--nproc-per-node=3", "--grace=2s", "--summary=run.json", *flags]
    output = lockstep("run", *flags, "train.py", cwd=directory, status=status)
    return output, json.loads((directory / "run.json").read_text())


def script(fault="pass", before="", timeout=300):
    return SCRIPT.format(fault=fault, before=before, timeout=timeout)


@pytest.mark.parametrize(
    ("fault", "status", "line", "words"),
    [
        ("time.sleep(99)", 124, 7, "rank 0: waiting in all_reduce [[4]], call 10 of gloo group 0"),
        ("ctypes.PyDLL(None).sleep(99)", 124, 7, "in native code"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", 124, None, "it is suspended"),
        ("dist.barrier()", 124, 7, "has made a different call"),
        ("sys.exit(0)", 1, None, "exited with status 0"),
        ("ctypes.string_at(0)", 139, 7, "SIGSEGV, at train.py:7"),
        ("raise ValueError", 1, 7, "failed first"),
    ],
)
def test_the_wait_is_followed_to_its_culprit(tmp_path, fault, status, line, words):
    text = script(f"if (rank, step) == (2, 9): {fault}")
    output, summary = run(tmp_path, text, "--hang-timeout=6s", status=status)
    assert summary["culprit"] == {"rank": 2, "where": line and f"train.py:{line}"}, output
    assert words in output


def test_a_tie_blames_both_ranks(tmp_path):
    text = script("if (rank, step) == (0, 9): dist.barrier()").replace("[1, 2]", "[1]")
    output, _ = run(tmp_path, text, "--hang-timeout=4s", "--nproc-per-node=2", status=124)
    assert "have made different calls" in output
    assert all(f"train.py:{line} in <module>" in output for line in (7, 9))
    assert "raise --hang-timeout" not in output


WORKER = """\
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, value = dist.get_rank(), torch.ones(4)
pending = [(dist.isend, dist.irecv)[rank](value, 1 - rank)]
if rank == 0: pending.append(dist.all_reduce(torch.ones(1), async_op=True))
time.sleep(5); pending[0].wait()
dist.all_reduce(torch.ones(1)) if rank else pending[1].wait()
for _ in range(25):  # rank 0 is nearly always in a call that no recorder sees
    time.sleep(0.2 * rank)
    dist.monitored_barrier()
print("healthy")
if rank: time.sleep(99)
dist.irecv(value, 1).wait()
"""


def test_a_rank_waits_only_once_it_stands_still_in_one_call(tmp_path):
    flags = ["--hang-timeout=3s", "--nproc-per-node=2"]
    output, summary = run(tmp_path, WORKER, *flags, status=124)
    assert output.count("] healthy") == 2, output
    assert summary["culprit"] == {"rank": 1, "where": "train.py:12"}, output
    assert "cannot be watched" not in output


def test_a_group_that_only_its_members_make(tmp_path):
    text = script("if rank < 2: dist.new_group([0, 1])\n    dist.new_group()")
    output, summary = run(tmp_path, text, "--hang-timeout=5s", status=124)
    # Rank 2 may connect to the others' group of the same number, and then go on to the next line.
    assert summary["culprit"] in [{"rank": 2, "where": f"train.py:{n}"} for n in (8, 9)], output
    assert "hint: every rank must call new_group for every group" in output


def test_an_exception_behind_a_finally_block_is_shown(tmp_path):
    text = script("try: 1 / (rank != 2)\n    finally: rank == 2 and dist.monitored_barrier()")
    output, summary = run(tmp_path, text, "--hang-timeout=5s", status=124)
    assert summary["culprit"] == {"rank": 2, "where": "train.py:7"}, output
    assert "ZeroDivisionError: division by zero" in output


NAMED_BACKEND = """\
import time, torch, torch.distributed as dist
from torch._C._distributed_c10d import Backend, ProcessGroupGloo
class Named(Backend):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.inner = ProcessGroupGloo(store, rank, size)
    def getBackendName(self): return "nccl2"
    def allreduce(self, tensors, options): return self.inner.allreduce(tensors, options)
dist.Backend.register_backend("named", Named, devices=["cpu"])
dist.init_process_group("named")
__import__("os").environ["TORCH_FR_BUFFER_SIZE"] = "0"
unrecorded = dist.new_group(backend="gloo"), dist.new_group(backend="gloo")
if dist.get_rank(): time.sleep(99)
dist.all_reduce(torch.ones(4))
"""


def test_each_backend_has_its_recorder_read_or_is_said_to_have_none(tmp_path):
    flags = ["--hang-timeout=4s", "--nproc-per-node=2"]
    output, _ = run(tmp_path, NAMED_BACKEND, *flags, status=124)
    assert "waiting in all_reduce [[4]], call 1 of nccl2 group 0, for rank 1" in output
    assert output.count("cannot be watched") == output.count("cover the backend gloo") == 1


def test_a_private_name_that_pytorch_has_lost_is_reported(tmp_path):
    text = (
        "import time, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "del dist.ProcessGroup._device_types\n"
        "time.sleep(2)\n"
    )
    output, _ = run(tmp_path, text, "--nproc-per-node=1", status=0)
    assert output.count("lacks a private name") == output.count("_device_types") == 1, output


def test_a_rank_that_never_joins(tmp_path):
    text = script(before="if rank == 1: time.sleep(99)")
    output, summary = run(tmp_path, text, "--hang-timeout=6s", status=124)
    assert summary["culprit"] == {"rank": 1, "where": "train.py:3"}, output
    assert "ranks 0, 2: waiting in init_process_group" in output


def test_the_rank_that_times_out_is_not_blamed(tmp_path):
    text = script("if (rank, step) == (0, 9): time.sleep(99)", timeout=15)
    output, summary = run(tmp_path, text, status=1)
    assert summary["culprit"] == {"rank": 0, "where": "train.py:7"}, output


def test_a_straggler_is_found_through_another_group(tmp_path):
    text = script("time.sleep(0.2 if rank == 2 else 0.05)", before="time.sleep(2 * (rank == 1))")
    output, summary = run(tmp_path, text, "--report=run.html", status=0)
    assert (summary["culprit"], summary["slowest"]) == (None, 2)
    first, second, slow = (rank["waited_seconds"] for rank in summary["ranks"])
    assert slow < min(first, second) / 3
    assert "was the slowest" in output
    assert "Timeline by rank" in (tmp_path / "run.html").read_text()


def test_time_for_which_all_ranks_are_suspended_is_left_out(tmp_path):
    suspend = "os.system(f'kill -STOP {os.getpid()}; sleep 4; kill -CONT {os.getpid()}')"
    _, summary = run(tmp_path, script(f"if step == 10: {suspend}"), status=0)
    assert summary["seconds"] < 2


LOADER = """\
import os, time, torch.distributed as dist, lockstep
dist.init_process_group("gloo")
def pause(): time.sleep(0.12 * (dist.get_rank() == 1))
def collate(rows):
    {loading}
    return lockstep.PackedCollator()(rows)
rows = [[1] * length for length in {lengths} * 30]
options = dict(model=None, collate_fn=collate, max_samples=1, shuffle=False, hidden_size=4096)
for batch in lockstep.PackedLoader(rows, 100, **options):
    time.sleep(batch["input_ids"].numel() / 500)
    {training}
    dist.barrier()
time.sleep(0.5)
"""


@pytest.mark.parametrize("cause", ["loading", "batches", "machine"])
def test_a_loaders_timings_show_the_cause(tmp_path, cause):
    text = LOADER.format(
        loading="pause()" if cause == "loading" else "",
        training="pause()" if cause == "machine" else "",
        lengths=[10, 80, 10] if cause == "batches" else [10, 10, 10],
    )
    output, summary = run(tmp_path, text, status=0)
    assert summary["cause"] == cause, output


def test_a_loader_names_no_cause_for_waiting_outside_its_steps(tmp_path):
    text = LOADER.format(loading="", training="", lengths=[10, 10, 10])
    text += "for _ in range(30): pause(); dist.barrier()\ntime.sleep(0.5)\n"
    output, summary = run(tmp_path, text, status=0)
    assert (summary["slowest"], summary.get("cause")) == (1, None), output


def test_other_programs_see_no_difference(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("mine = True")
    (tmp_path / "show.py").write_text(
        "import os, sys, sitecustomize\n"
        "print(sitecustomize.mine, sys.path, os.environ['PYTHONPATH'], len(sys._current_frames()))"
    )
    watched, alone = (
        lockstep("run", *flags, "show.py", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
        for flags in ([], ["--no-watch"])
    )
    assert watched == alone
    assert watched.startswith("[0] True")


def test_a_recorded_error_is_private_and_removed(tmp_path):
    (tmp_path / "tmp").mkdir()
    show = (
        "import os; print(oct(os.stat(os.path.dirname(os.environ['TORCHELASTIC_ERROR_FILE']))[0]))"
    )
    command = ["run", "--no-python", sys.executable, "-c", show]
    assert "0o40700" in lockstep(*command, TMPDIR=str(tmp_path / "tmp"))
    assert not list((tmp_path / "tmp").iterdir())
