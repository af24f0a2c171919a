"""The trainers with a model that is trained offloaded, beside the libraries' own in memory."""

import os
import shutil
from functools import partial

import pytest
import torch
import transformers

import lockstep
from offloaded_recipes import both, case_of, trainer_for, with_arguments
from offloaded_training import bytes_moved, in_memory, weights
from recipes import assert_same, logs_of


# `make test-sharded` runs all cases, on one rank and on two.
@pytest.mark.parametrize(
    "name", ["Trainer, the loader's steps", "Trainer, a loss with state", "DPO"]
)
def test_the_same_training_as_in_memory(name):
    assert_same(both(**case_of(name)))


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
    "name", ["SFT, router", "Trainer, the loader's steps", "Trainer, a loss function"]
)
def test_the_bytes_of_a_step_do_not_grow_with_accumulation(tmp_path, name):
    def bytes_in_last_step(accumulation):
        case = {"gradient_accumulation_steps": accumulation, "per_device_train_batch_size": 1}
        trainer = trainer_for(directory=tmp_path, max_steps=3, **case_of(name) | case)
        trainer.add_callback(counter := CountingBytes())
        trainer.train()
        return counter.totals[-1] - counter.totals[-2]

    assert 0 < bytes_in_last_step(6) <= 1.2 * bytes_in_last_step(2)


def test_batches_that_do_not_fit_together_run_in_groups(monkeypatch):
    sizes = []

    def counting(model, batches, function):
        sizes.append(len(batches))
        return lockstep.accumulate(model, batches, function)

    monkeypatch.setattr("lockstep._integrations.steps.passes.accumulate", counting)
    limits = {"max_tokens": 32, "memory": "1280KiB"}
    assert_same(
        both("SFT", ours=limits, gradient_checkpointing=True, gradient_accumulation_steps=6)
    )
    assert len(sizes) > 3
    assert max(sizes) > 1


def test_the_checks_leave_no_gradient(tmp_path):
    trainer = trainer_for("", tmp_path)
    model, rows = trainer.model, trainer.train_dataset
    lockstep.PackedLoader(rows, 64, model=model)
    lockstep.pack_model(model, fallback=False)(**trainer.data_collator(rows))
    assert all(parameter.grad is None for parameter in model.parameters())


def on_another_device(kind):
    def make(args, **given):
        vars(args)["_setup_devices"] = torch.device("meta")
        return kind(args=args, **given)

    return make


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"optim": "adafactor"}, "optim='adafactor' cannot train an offloaded model"),
        (
            {"extend": with_arguments(optimizer_cls_and_kwargs=(torch.optim.LBFGS, {}))},
            "optimizer_cls_and_kwargs cannot train an offloaded model",
        ),
        ({"fp16": True}, "fp16 cannot be used"),
        ({"extend": on_another_device}, "offloaded for cpu, but the trainer runs on meta"),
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


@pytest.mark.parametrize(("packed", "error"), [(True, "trained offloaded"), (False, "param")])
def test_an_offloaded_checkpoint_is_refused_in_memory(tmp_path, packed, error):
    trainer_for("", tmp_path, max_steps=1, **SAVING).train()
    with pytest.raises(ValueError, match=error):
        trainer_for("", tmp_path, is_offloaded=False, packed=packed).train(True)


def test_a_checkpoint_from_memory_is_refused(tmp_path):
    trainer_for("", tmp_path, is_offloaded=False, max_steps=1, **SAVING).train()
    with pytest.raises(ValueError, match="was trained in memory"):
        trainer_for("", tmp_path).train(resume_from_checkpoint=True)
