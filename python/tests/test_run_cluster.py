"""``lockstep run`` on the test clusters. ``make test-cluster`` runs this file on each."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from launching import PROJECT, launch, lockstep
from lockstep._planner.binary import find_binary
from test_examples import check_the_rl_job

TESTBED = os.environ.get("LOCKSTEP_TESTBED")
ENGINE = "ray" if "RAY_ADDRESS" in os.environ else "slurm"
RUN = ["run", f"--engine={ENGINE}"]

pytestmark = pytest.mark.skipif(not TESTBED, reason="needs a test cluster; see make test-cluster")
ray_only = pytest.mark.skipif(ENGINE != "ray", reason="needs Ray")
slurm_only = pytest.mark.skipif(ENGINE != "slurm", reason="needs Slurm")

SAVER = "trap 'sleep 4; echo saved; exit' INT TERM; echo ready; while :; do sleep 0.1; done"


@pytest.fixture
def shared(request):
    directory = Path(os.environ["LOCKSTEP_TESTBED_SHARED"], request.node.name)
    directory.mkdir()
    return directory


def test_roles_are_placed_and_numbered(shared):
    (shared / "job.yaml").write_text("""
        x-role: &role
          command: sh -c 'echo $RANK $(hostname) $MASTER_ADDR:$MASTER_PORT $CUDA_VISIBLE_DEVICES'
          cpus: 0.5
        roles:
          trainer: {<<: *role, gpus: 1}
          rollout: {<<: *role, gpus: 1}
          reward: {<<: *role, count: 3}
        placement:
          - together: [trainer, rollout]
          - spread: [reward]
    """)
    output = lockstep(*RUN, "-f", "job.yaml", cwd=shared)
    lines = re.findall(r"^\[(\w+) \d\] (\d) (\w+) (\S+) ?(.*)$", output, re.M)
    roles, ranks, hosts, masters, gpus = zip(*sorted(lines, key=lambda line: line[1]), strict=True)
    assert roles == ("trainer", "rollout", "reward", "reward", "reward")
    assert (ranks, gpus) == (tuple("01234"), ("0,1", "0,1", "", "", ""))
    assert (len(set(hosts[:3])), len(set(hosts)), len(set(masters))) == (1, 3, 1)
    nodes = lockstep("nodes", f"--engine={ENGINE}")
    assert re.search(rf"^{hosts[0]} +{masters[0].split(':')[0]} ", nodes, re.M)


def test_ctrl_c_gives_the_ranks_their_grace(shared):
    """On Ray, this client reaches nothing but the dashboard, and has no Python."""
    through = [TESTBED, "outside"] if ENGINE == "ray" else []
    (shared / "saver.sh").write_text(f"#!/bin/sh\necho files: $(ls)\n{SAVER}")
    (shared / "saver.sh").chmod(0o755)
    (shared / "model.pt").touch()
    (shared / ".gitignore").write_text("*.pt")
    args = ["--nnodes=2", "--nproc-per-node=gpu", "--no-python", shared / "saver.sh"]
    with launch(*RUN, *args, cwd=shared, through=through) as job:
        job.read_until("ready", 4)
        job.send_signal(signal.SIGINT)
        output = job.finish(130)
    assert output.count("saved") == 4
    assert output.count("files: saver.sh\n" if ENGINE == "ray" else "files: model.pt") == 4


@ray_only
def test_a_detached_job_is_followed_and_stopped(shared):
    (shared / "saver.sh").write_text(f"printf '\\377 %s\\n' $SECRET; {SAVER}")
    args = ["--detach", "--env=SECRET", "--no-python", "sh", "saver.sh"]
    job = lockstep(*RUN, *args, cwd=shared, SECRET="hush-hush").split()[-1]
    with launch("attach", job) as first:
        first.read_until("ready")
        first.send_signal(signal.SIGINT)
        assert "[0] \ufffd hush-hush" in first.finish(130)
    lockstep("stop", job)
    assert re.search(r"ready.*saved.*stopped by SIGTERM", lockstep("attach", job, status=143), re.S)

    job = lockstep(*RUN, "--detach", "--no-python", "sh", "-c", "exit 7", cwd=shared).split()[-1]
    assert "failed first: sh exited with status 7" in lockstep("attach", job, status=7)
    assert "has no job" in lockstep("stop", "nonsense", status=1)


@ray_only
def test_the_rl_job_runs_unchanged():
    check_the_rl_job(ENGINE)


def shell(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


def test_a_hang_on_another_node_is_found(shared):
    (shared / "hang.py").write_text(
        "import time, torch.distributed as dist\ndist.init_process_group('gloo')\n"
        "if dist.get_rank() == 1: time.sleep(300)\ndist.barrier()"
    )
    flags = ["--nnodes=2", "--hang-timeout=8s", "--summary=run.json"]
    lockstep(*RUN, *flags, "hang.py", cwd=shared, status=124)
    summary = json.loads((shared / "run.json").read_text())
    assert summary["culprit"] == {"rank": 1, "where": "hang.py:3"}
    assert summary["ranks"][0]["node"] != summary["ranks"][1]["node"]


def test_a_cancelled_job_does_not_come_back(shared):
    flags = ["--nnodes=2", "--max-restarts=3", "--no-python"]
    with launch(*RUN, *flags, "sh", "-c", "echo ready; exec sleep 300", cwd=shared) as job:
        job.read_until("ready", 2)
        if ENGINE == "slurm":
            shell("scancel --me")
        else:
            running = r"submission_id='(lockstep-\w+)'[^\n]*?status=<JobStatus.RUNNING"
            shell(f"ray job stop {re.search(running, shell('ray job list'))[1]}")
        output = job.finish(143)
    assert re.search(r"ended from outside: .* was (cancelled|stopped)", output)
    assert "restart" not in output
    assert "failed first" not in output


@ray_only
def test_files_that_ranks_write_are_kept(shared):
    (shared / "shipped.txt").touch()
    command = ["--no-python", "sh", "-c", "mkdir out; echo saved > out/model.pt"]
    output = lockstep(*RUN, *command, cwd=shared)
    node, path = re.search(r"(\w+) keeps a file that the ranks wrote: (.*)", output).groups()
    work = Path(path).parents[1]
    assert shell(f"{TESTBED} on {node} sh -c 'ls {work}; cat {path}'") == "out\nsaved\n"


@slurm_only
def test_a_job_does_not_lose_its_gpus_unannounced(shared):
    shell("scontrol update nodename=node[1-2] state=drain reason=test")
    try:
        output = lockstep(*RUN, "--nnodes=2", "--no-python", "true", cwd=shared, status=1)
    finally:
        shell("scontrol update nodename=node[1-2] state=resume")
        while len(lockstep("nodes", "--engine=slurm").splitlines()) < 4:
            time.sleep(0.5)
    assert "1 GPU each" in output


def ends_of(output):
    return re.findall(r"(\d) ranks end after \d+ steps, with counts (.*)", output)


def test_a_node_dies_and_returns_and_each_sample_counts_once(shared):
    with launch(*RUN, "--nnodes=2:3", "train.py", shared, 3, 2) as job:
        job.read_until("mid-epoch", 3)
        shell(f"{TESTBED} kill node1")
        job.read_until("mid-epoch", 5)
        shell(f"{TESTBED} restore node1")
        output = job.finish()
    assert "lost node node1" in output
    assert ends_of(output) == [("3", "[1.0]")] * 3


def wait_for(path, text, count):
    for _ in range(2000):
        if path.exists() and path.read_text().count(text) >= count:
            return
        time.sleep(0.1)
    raise AssertionError(f"no {count} of {text!r} in:\n{path.read_text()}")


@slurm_only
def test_one_launcher_a_node_outlasts_a_lost_node_and_the_time_limit(shared):
    line = (
        f"{find_binary()} run --nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint node0:29400 "
        f"--rdzv-id job --lost-after 5s --grace 2s --requeue train.py {shared} 2"
    )
    log = shared / "log"
    (shared / "job.sh").write_text(
        f"#!/bin/sh\nexport PYTHON_EXEC={sys.executable}\n"
        f"srun --no-kill --wait=0 {line} $([ $SLURM_RESTART_COUNT ] && echo 0 || echo 9)"
    )
    options = f"-N3 --no-kill --requeue --time=2 --open-mode=append -o {log} -D {PROJECT}"
    job = shell(f"sbatch --parsable {options} {shared}/job.sh").strip()
    try:
        wait_for(log, "mid-epoch", 3)
        shell(f"{TESTBED} kill node1")
        wait_for(log, "mid-epoch", 5)
        shell(f"{TESTBED} restore node1")
        # Slurm gives a job no node back, so this launcher is started by hand.
        by_hand = [TESTBED, "on", "node1", "env", "-C", PROJECT, f"PYTHON_EXEC={sys.executable}"]
        with launch(*line.replace("--requeue ", "").split()[1:], 9, through=by_hand) as returned:
            returned.read_until("mid-epoch")
            assert "stopped before the time limit" in returned.finish(124)
        for _ in range(100):  # Slurm would have it wait two minutes
            if "PENDING" in shell(f"squeue -h -j {job} -o %T"):
                break
            time.sleep(1)
        shell(f"scontrol update jobid={job} starttime=now")
        wait_for(log, "ranks end", 3)
    finally:
        shell(f"scancel {job}")
    assert ends_of(log.read_text()) == [("3", "[1.0]")] * 3
    time.sleep(3)
    for node in "node0", "node1", "node2":
        assert "train.py" not in shell(f"{TESTBED} on {node} ps -eo args")


@slurm_only
def test_a_suspended_job_goes_on(shared):
    log = shared / "log"
    (shared / "job.sh").write_text(
        f"#!/bin/sh\n{find_binary()} run --engine slurm --nnodes 2 --gpus-per-proc 0 "
        f"--lost-after 4s --no-python sh -c 'echo up; until [ -e {shared}/end ]; do sleep 1; done'"
        "\necho status $?"
    )
    job = shell(f"sbatch --parsable -N2 -o {log} {shared}/job.sh").strip()
    wait_for(log, "up", 2)
    shell(f"scontrol suspend {job}; sleep 10; scontrol resume {job}; sleep 3; touch {shared}/end")
    wait_for(log, "status", 1)
    assert "status 0" in log.read_text()
