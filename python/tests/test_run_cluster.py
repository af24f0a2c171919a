"""``lockstep run`` on the test clusters. ``make test-cluster`` runs this file on each."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from launching import launch, lockstep
from test_examples import check_the_rl_job

TESTBED = os.environ.get("LOCKSTEP_TESTBED")
ENGINE = "ray" if "RAY_ADDRESS" in os.environ else "slurm"
RUN = ["run", f"--engine={ENGINE}"]

pytestmark = pytest.mark.skipif(not TESTBED, reason="needs a test cluster; see make test-cluster")
ray_only = pytest.mark.skipif(ENGINE != "ray", reason="needs Ray")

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


def test_a_node_dies_mid_epoch_and_each_sample_counts_once(shared):
    with launch(*RUN, "--nnodes=2:3", "train.py", shared, 5) as job:
        job.read_until("mid-epoch", 3)
        subprocess.run([TESTBED, "kill", "node1"], check=True)
        output = job.finish()
    assert "lost node node1" in output
    ends = re.findall(r"(\d) ranks end after (\d+) steps, with counts (.*)", output)
    assert [(ranks, counts) for ranks, _, counts in ends] == [("2", "[1.0]")] * 2
    assert int(ends[0][1]) < 18  # a whole epoch on two ranks takes 20
    subprocess.run([TESTBED, "restore", "node1"], check=True)
