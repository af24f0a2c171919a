"""Every trainer with an offloaded training state, on one rank and on two."""

from functools import partial

import pytest
import torch

from forked import fork, join_as_launched
from offloaded_recipes import CASES, SMALL, both, case_of, trainer_for
from offloaded_training import in_memory, offloaded, weights
from recipes import assert_same, logs_of


@pytest.mark.parametrize("name", [name for name in CASES if name != "SFT, spread"])
def test_one_rank(name):
    assert_same(both(**case_of(name)))


def on_a_rank(rank, name):
    join_as_launched(rank, 2)
    return both(**case_of(name))


# TRL shares precomputed scores through the dataset's files, which these datasets do not have.
@pytest.mark.parametrize("name", [name for name in CASES if name != "DPO, precomputed"])
def test_two_ranks(name):
    for results in fork(2, on_a_rank, name):
        assert_same(results)


def test_bfloat16_autocast():
    (want, their_logs), (got, our_logs) = both("SFT", bf16=True, **SMALL)
    assert torch.dist(torch.tensor(got), torch.tensor(want)) < 0.05 * torch.tensor(want).norm()
    assert [log["loss"] for log in our_logs] == pytest.approx(
        [log["loss"] for log in their_logs], rel=0.01
    )


def test_the_master_weights_of_a_bfloat16_model_survive_a_checkpoint(tmp_path):
    case = {"load": partial(offloaded, dtype=torch.bfloat16), "learning_rate": 1e-4} | SMALL
    unbroken = trainer_for("SFT", tmp_path, save_strategy="steps", save_steps=1, **case)
    unbroken.train()
    resumed = trainer_for("SFT", tmp_path / "resumed", **case)
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert weights(resumed.model).equal(weights(unbroken.model))


def saving_each_step(rank, directory):
    join_as_launched(rank, 2)
    own = directory / f"model-{rank}"
    trainer = trainer_for(
        "", own, per_device_train_batch_size=1, save_strategy="steps", save_steps=1
    )
    trainer.args.output_dir = str(directory)
    trainer.train()
    trainer.save_model(directory / "final")
    return logs_of(trainer)[:-1]


def test_a_run_on_two_ranks_resumes_on_one(tmp_path):
    logs, _ = fork(2, saving_each_step, tmp_path)
    resumed = trainer_for("", tmp_path / "model-0", per_device_train_batch_size=2)
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-1")
    for ours, unbroken in zip(logs_of(resumed)[:-1], logs, strict=True):
        assert ours == pytest.approx(unbroken, rel=1e-4)
    torch.testing.assert_close(weights(resumed.model), weights(in_memory(tmp_path / "final")))
