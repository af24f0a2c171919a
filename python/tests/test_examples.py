"""Short runs of the examples, started as their instructions say."""

import re
from pathlib import Path

from launching import lockstep

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_demo_learns():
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
