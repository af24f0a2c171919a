"""Short runs of the examples, started as their instructions say."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from launching import lockstep

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_demo_shows_the_same_losses_for_all_three_trainers():
    command = [sys.executable, EXAMPLES / "compare.py", "--steps=2", "--max-length=160"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    rows = [line.split()[4:] for line in printed.splitlines() if line.startswith("loss of step")]
    losses = np.array(rows, float)
    assert losses.shape == (2, 3)
    assert np.ptp(losses, axis=1).max() < 2e-4 < losses[0, 0] - losses[1, 0]
    assert "times as fast as tuned TRL" in printed


def test_the_loaders_demo_learns():
    arguments = ["--max-tokens=256", "--steps=30", "--padded-steps=2"]
    printed = lockstep("run", "--nproc-per-node=2", EXAMPLES / "train.py", *arguments)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[3] < losses[0] - 1
    assert re.search(r"useful tokens a second: packed [\d,]+, padded [\d,]+", printed)


def test_the_rl_job_earns_more_reward():
    check_the_rl_job("local")


def check_the_rl_job(engine):
    flags = [f"--engine={engine}", "--env=STEPS=25"]
    printed = lockstep("run", "-f", "job.yaml", *flags, cwd=EXAMPLES / "rl")
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", printed)]
    assert len(rewards) == 5
    assert rewards[-1] > 1.7 * rewards[0]
