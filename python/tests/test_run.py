"""``lockstep run`` on one machine, with real ranks and beside the real torchrun."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest

from launching import launch, lockstep


def test_the_environment_is_torchruns(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("PYTHON_EXEC", sys.executable)
    monkeypatch.setenv("PWD", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dump.py").write_text(
        "import json, os, sys\n"
        "seen = dict(os.environ, argv=sys.argv, python=sys.executable, cwd=os.getcwd())\n"
        "json.dump(seen, open(os.environ['RANK'] + '.json', 'w'))"
    )
    args = ["--nproc_per_node", "2", "--role", "actor", "--max-restarts=3", "--rdzv-id=job7"]
    args += [f"--master-port={free_port()}", "dump.py", "--role", "x y", "-m"]

    def environments():
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *args], env=os.environ, check=True
    )
    theirs = environments()
    lockstep("run", *args, cwd=tmp_path)
    for ours, torchruns in zip(environments(), theirs, strict=True):
        assert ours.pop("TORCHELASTIC_USE_AGENT_STORE") == "False"
        assert ours.pop("TORCHELASTIC_ERROR_FILE").endswith("error.json")
        assert socket.gethostbyname(torchruns["MASTER_ADDR"]) == ours.pop("MASTER_ADDR")
        for name in "TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE", "MASTER_ADDR":
            del torchruns[name]
        assert ours == torchruns


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_ddp_trains_across_separately_launched_nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))  # for the launchers' secret
    world = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with launch("run", *world, "--node-rank=1", "train.py", tmp_path) as second:
        first = lockstep("run", *world, "--node-rank=0", "train.py", tmp_path)
        assert re.search(r"\[1\] 2 ranks end .* counts \[1.0\]", second.finish())
    assert re.search(r"\[0\] 2 ranks end .* counts \[1.0\]", first)


def test_the_rank_that_raised_is_blamed_although_its_peer_exits_first(tmp_path):
    (tmp_path / "crash.py").write_text(
        "import atexit, time, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.barrier()\n"
        "if dist.get_rank() == 1:\n"
        "    atexit.register(lambda: (dist.destroy_process_group(), time.sleep(2.5)))\n"
        "    raise ValueError('bad batch')\n"
        "dist.all_reduce(torch.ones(1))\n"
    )
    output = lockstep("run", "--nproc-per-node=2", "crash.py", cwd=tmp_path, status=1)
    assert re.search(r"\[0\] .*RuntimeError", output)
    assert re.search(
        r"lockstep: rank 1 on \S+ failed first.*ValueError: bad batch\n$", output, re.S
    )


SAVER = """
import os, signal, subprocess, sys, time
def save(number, _):
    signal.signal(number, signal.SIG_IGN)
    time.sleep(0.3)
    print("saved", "with" if loader.poll() is None else "without", "its loader")
    sys.exit()
signal.signal(signal.SIGTERM, save), signal.signal(signal.SIGINT, save)
loader = subprocess.Popen(["sleep", "600"])
daemon = subprocess.Popen(["sleep", "600"], start_new_session=sys.platform == "linux")
print("pids", os.getppid(), os.getpid(), loader.pid, daemon.pid)
time.sleep(600)
"""


@pytest.mark.parametrize("how", ["TERM", "TERM to the agent too", "INT twice at once", "KILL"])
def test_a_signalled_launcher_leaves_nothing_behind(tmp_path, how):
    (tmp_path / "saver.py").write_text(SAVER)
    with launch("run", "--nproc-per-node=2", "saver.py", cwd=tmp_path) as job:
        job.read_until("pids", 2)
        pids = [int(pid) for pid in re.findall(r" (\d+)", job.output)]
        if how == "KILL":
            job.kill()
            job.finish(-signal.SIGKILL)
        elif "INT" in how:  # as timeout signals its child, and then its group
            job.send_signal(signal.SIGINT)
            time.sleep(0.002)
            job.send_signal(signal.SIGINT)
            assert job.finish(130).count("saved with its loader") == 2
        else:
            if "agent" in how:  # as Slurm and systemd signal every process
                os.kill(pids[0], signal.SIGTERM)
            job.terminate()
            assert job.finish(143).count("saved with its loader") == 2

    deadline = time.monotonic() + (60 if how == "KILL" else 0)
    listing = ["ps", "-o", "pid=", "-p", ",".join(map(str, pids))]
    while alive := subprocess.run(listing, capture_output=True).stdout:
        assert time.monotonic() < deadline, alive
        time.sleep(0.05)
