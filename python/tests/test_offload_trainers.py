"""The trainers with a model that is trained offloaded, beside the libraries' own in memory."""

import os
import shutil
import tempfile
from functools import partial

import pytest
import torch
import transformers

import lockstep
from forked import fork, join_as_launched
from offloaded_training import bytes_moved, in_memory, offloaded, weights
from recipes import assert_same, logs_of, new_trainer

# TrainingArguments' own optimizer and clipping. The large epsilon keeps Adam from turning the
# rounding error of a tiny gradient into a whole step.
DEFAULTS = {"optim": transformers.TrainingArguments.optim, "max_grad_norm": 1.0}
DEFAULTS |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "weight_decay": 0.1}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 3, "system": 14}
SMALL = {"ours": {"max_tokens": 64}}


def trainer_for(method, directory, is_offloaded=True, packed=None, **case):
    case = DEFAULTS | ({"load": offloaded} if is_offloaded else {}) | case
    return new_trainer(method, is_offloaded if packed is None else packed, directory, **case)


def both(method, **case):
    """Return the change in the weights and the logs, in memory and offloaded."""
    results = []
    for is_offloaded in False, True:
        with tempfile.TemporaryDirectory() as directory:
            trainer = trainer_for(method, directory, is_offloaded, **case)
            before = weights(trainer.model)
            trainer.train()
            results.append(((weights(trainer.model) - before).tolist(), logs_of(trainer)[:-1]))
    return results


def with_arguments(**arguments):
    return lambda kind: partial(kind, **arguments)


def squared_logits(outputs, labels, num_items_in_batch):
    return outputs.logits[labels >= 0].square().sum() / num_items_in_batch / 100


def keeping_state(kind):
    class KeepingState(kind):
        def compute_loss(self, model, inputs, **options):
            self.weight = inputs["input_ids"].float().mean() / 30
            loss = super().compute_loss(model, inputs, **options)
            return loss * self.weight

    return KeepingState


CASES = {
    "Trainer": EVALUATED,
    "Trainer, the loader's steps": SMALL | {"packed": True, "gradient_checkpointing": True},
    "Trainer, smoothed labels": {"label_smoothing_factor": 0.1},
    "Trainer, a loss function": {"extend": with_arguments(compute_loss_func=squared_logits)},
    "Trainer, a loss with state": {"extend": keeping_state},
    "SFT": EVALUATED | SMALL | {"gradient_checkpointing": True},
    "SFT, router": SMALL | {"family": "mixtral", "router_aux_loss_coef": 0.5},
    "DPO": EVALUATED | SMALL,
    "KTO": SMALL,
    "Reward": SMALL,
    "GRPO": {"beta": 0.1, "system": 14},
    "RLOO": {"beta": 0.1},
}
ON_RANKS = ["Trainer, the loader's steps"]


def case_of(name):
    return {"method": name.partition(",")[0].removeprefix("Trainer"), **CASES[name]}


@pytest.mark.parametrize("name", CASES)
def test_the_same_training_as_in_memory(name):
    assert_same(both(**case_of(name)))


def test_bfloat16_autocast():
    (want, their_logs), (got, our_logs) = both("SFT", bf16=True, **SMALL)
    assert torch.dist(torch.tensor(got), torch.tensor(want)) < 0.05 * torch.tensor(want).norm()
    assert [log["loss"] for log in our_logs] == pytest.approx(
        [log["loss"] for log in their_logs], rel=0.01
    )


def test_an_optimizer_of_the_users(tmp_path):
    def with_optimizer(build):
        def make(kind, model, **given):
            optimizer = build(torch.optim.RMSprop, model.parameters(), lr=1e-3, eps=1e-3)
            return kind(model=model, optimizers=(optimizer, None), **given)

        return lambda kind: partial(make, kind)

    def build(kind, parameters, **options):
        parameters = list(parameters)
        if type(parameters[0]) is torch.nn.Parameter:
            return kind(parameters, **options)
        return lockstep.offload_optimizer(kind, parameters, **options)

    assert_same(both("", extend=with_optimizer(build)))
    plain = with_optimizer(lambda kind, parameters, **options: kind(parameters, **options))
    with pytest.raises(ValueError, match=r"RMSprop from optimizers .*\nhint: .*offload_optimizer"):
        trainer_for("", tmp_path, extend=plain).train()
    with pytest.raises(RuntimeError, match=r"use lockstep\.PackedTrainer"):
        trainer_for("", tmp_path, packed=False, extend=with_optimizer(build)).train()


class CountingBytes(transformers.TrainerCallback):
    def __init__(self):
        self.totals = []

    def on_step_end(self, *_, model, **__):
        self.totals.append(bytes_moved(model))


@pytest.mark.parametrize(
    "name", ["SFT, router", "Trainer, the loader's steps", "Trainer, a loss function", "Reward"]
)
def test_the_bytes_of_a_step_do_not_grow_with_accumulation(tmp_path, name):
    def bytes_in_last_step(accumulation):
        case = {"gradient_accumulation_steps": accumulation, "per_device_train_batch_size": 1}
        trainer = trainer_for(directory=tmp_path, max_steps=3, **case_of(name) | case)
        trainer.add_callback(counter := CountingBytes())
        trainer.train()
        return counter.totals[-1] - counter.totals[-2]

    assert 0 < bytes_in_last_step(6) <= 1.2 * bytes_in_last_step(2)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"optim": "adafactor"}, "optim='adafactor' cannot train an offloaded model"),
        (
            {"extend": with_arguments(optimizer_cls_and_kwargs=(torch.optim.LBFGS, {}))},
            "optimizer_cls_and_kwargs cannot train an offloaded model",
        ),
        ({"fp16": True}, "fp16 cannot be used"),
        ({"bf16_full_eval": True}, "bf16_full_eval cannot be used"),
        ({"method": "SFT", "lora": True}, "offload the model without train=True"),
        ({"method": "DPO", "sync_ref_model": True}, "turn sync_ref_model off"),
        ({"packed": False}, "offload_optimizer.*use lockstep.PackedTrainer"),
        ({"packed": False, "max_grad_norm": 0}, "offload_optimizer"),
        ({"ours": {"memory": "64KiB"}}, "a lower budget"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, case, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        trainer_for(directory=tmp_path, **{"method": ""} | case).train()


@pytest.mark.parametrize("method", ["DPO", "RLOO"])
def test_the_default_reference_is_offloaded(tmp_path, method):
    trainer = trainer_for(method, tmp_path, beta=0.1)
    assert trainer.ref_model.offload_stats is not trainer.model.offload_stats


SAVING = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}


def saved_weights(directory):
    return weights(in_memory(directory))


def test_an_interrupted_save_leaves_only_whole_checkpoints(tmp_path, monkeypatch):
    """Each state of the directory that a kill could leave is copied, and then examined."""
    run, states = tmp_path / "run", []

    def copying_first(change):
        def copy_and_change(path, *args, **kwargs):
            if not states or states[-1] is not None:
                states.append(None)  # The copying itself changes files too.
                states[-1] = shutil.copytree(run, tmp_path / str(len(states)))
            return change(path, *args, **kwargs)

        return copy_and_change

    trainer = trainer_for("", run, **SAVING)
    with monkeypatch.context() as patches:
        for name in "rename", "replace", "unlink":
            patches.setattr(os, name, copying_first(getattr(os, name)))
        trainer.train()
    files = {path.name for path in (run / "checkpoint-3").iterdir()}
    assert [path.name for path in run.iterdir() if path.is_dir()] == ["checkpoint-3"]

    last = []
    for state in states:
        checkpoints = sorted(state.glob("checkpoint-*"))
        assert all({path.name for path in each.iterdir()} == files for each in checkpoints)
        last.append(checkpoints[-1].name if checkpoints else "")
    assert last == sorted(last)
    assert set(last) == {"", "checkpoint-1", "checkpoint-2", "checkpoint-3"}

    unfinished = states[last.index("checkpoint-2") - 1]
    resumed = trainer_for("", unfinished, **SAVING)
    resumed.train(resume_from_checkpoint=True)
    for ours, unbroken in zip(logs_of(resumed)[:-1], logs_of(trainer)[:-1], strict=True):
        assert ours == pytest.approx(unbroken, rel=1e-5)
    torch.testing.assert_close(saved_weights(unfinished / "checkpoint-3"), weights(trainer.model))


def test_a_checkpoint_that_was_being_replaced_comes_back(tmp_path):
    trainer_for("", tmp_path, max_steps=1, **SAVING).train()
    os.renames(tmp_path / "checkpoint-1", tmp_path / ".unfinished/replaced/checkpoint-1")
    trainer_for("", tmp_path, max_steps=2).train(resume_from_checkpoint=True)
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["checkpoint-1"]


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_only_model": True}
    case = SAVING | best | {"eval_strategy": "steps", "eval_steps": 1}
    trainer = trainer_for("", tmp_path, **case)
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-1")
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["checkpoint-1"]
    assert weights(trainer.model).equal(saved_weights(tmp_path / "checkpoint-1"))


def test_a_checkpoint_from_memory_is_refused(tmp_path):
    trainer_for("", tmp_path, is_offloaded=False, max_steps=1, **SAVING).train()
    with pytest.raises(ValueError, match="was trained in memory"):
        trainer_for("", tmp_path).train(resume_from_checkpoint=True)


def on_ranks(rank, directory):
    join_as_launched(rank, 2)
    results = {name: both(**case_of(name)) for name in ON_RANKS}
    own = directory / f"model-{rank}"
    trainer = trainer_for(
        "", own, per_device_train_batch_size=1, **SAVING | {"save_total_limit": 0}
    )
    trainer.args.output_dir = str(directory)
    trainer.train()
    trainer.save_model(directory / "final")
    return results, logs_of(trainer)[:-1]


def test_two_ranks_and_resuming_on_one(tmp_path):
    for results, _ in (of_ranks := fork(2, on_ranks, tmp_path)):
        for result in results.values():
            assert_same(result)
    resumed = trainer_for("", tmp_path / "model-0", per_device_train_batch_size=2)
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-1")
    for ours, unbroken in zip(logs_of(resumed)[:-1], of_ranks[0][1], strict=True):
        assert ours == pytest.approx(unbroken, rel=1e-4)
    torch.testing.assert_close(weights(resumed.model), saved_weights(tmp_path / "final"))
