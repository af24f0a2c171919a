"""An offloaded training run resumes exactly, and survives full disks and kills."""

import contextlib
import errno
import os
import resource
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

import lockstep
import offloading
from forked import DIED, fork
from lockstep._offload.checkpoint.writer import TensorFile
from lockstep._offload.training.stores import DiskStore
from offloaded_training import (
    in_memory,
    offloaded,
    optimizer_for,
    save_model,
    steps,
    train,
    weights,
)

STEPS = steps(4, 1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@contextlib.contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_run_in_bfloat16_resumes_exactly_with_its_scheduler(saved, tmp_path):
    def start(over_least):
        model = offloaded(saved, over_least, dtype="bfloat16")
        optimizer = optimizer_for(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def run(some):
            after_step = lambda: (scheduler.step(), optimizer.zero_grad())  # noqa: E731
            train(model, optimizer, some, max_norm=float("inf"), after_step=after_step)
            return weights(model)

        return optimizer, scheduler, run

    optimizer, scheduler, run = start(2)
    run(STEPS[:2])
    optimizer.save_checkpoint(tmp_path / "state", scheduler.state_dict())
    want = run(STEPS[2:])
    for optimizer, scheduler, run in ((optimizer, scheduler, run), start(2)):  # noqa: B020
        scheduler.load_state_dict(optimizer.load_checkpoint(tmp_path / "state"))
        assert run(STEPS[2:]).equal(want)


def test_buffers_and_a_run_without_a_step_are_restored(tmp_path):
    offloading.build("resnet").save_pretrained(tmp_path)
    first, second = offloaded(tmp_path), offloaded(tmp_path)
    first(offloading.PIXELS * 2)
    optimizer_for(first).save_checkpoint(tmp_path / "state")
    assert not all(map(torch.equal, first.buffers(), second.buffers()))
    optimizer_for(second).load_checkpoint(tmp_path / "state")
    assert all(map(torch.equal, first.buffers(), second.buffers()))


def test_a_checkpoint_that_does_not_fit_the_run_changes_nothing(saved, tmp_path):
    model, path = offloaded(saved), tmp_path / "state"
    train(model, optimizer := optimizer_for(model), STEPS[:1])
    optimizer.save_checkpoint(path)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-1])
    tensors, moment = load_file(path), "model.norm.weight:exp_avg"
    save_file({key: tensors[key] for key in tensors.keys() - {moment}}, tmp_path / "lacking")
    save_file(tensors | {"lockstep.training": tensors["lockstep.training"] * 0}, tmp_path / "zeros")
    other, wider = offloaded(saved), offloaded(save_model(tmp_path / "wider", intermediate_size=80))
    reverse = lambda model: list(model.parameters())[::-1]  # noqa: E731
    for loading, file, message in [
        (optimizer_for(other, torch.optim.Adam), path, "the optimizer is AdamW in .*, but Adam in"),
        (optimizer_for(other, groups=reverse), path, "parameter 0 of group 0 is model.embed"),
        (optimizer_for(wider), path, "the shape of model.layers.0.mlp.gate_proj.weight is"),
        (optimizer_for(other), tmp_path / "cut", "is cut short"),
        (optimizer_for(other), tmp_path / "lacking", f"is damaged: {moment} is missing"),
        (optimizer_for(other), tmp_path / "zeros", "is damaged: its entry lockstep.training"),
        (optimizer_for(other), saved / "model.safetensors", "not written by save_checkpoint"),
        (optimizer_for(other), tmp_path, "is not a file"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            loading.load_checkpoint(file)
    assert weights(other).equal(weights(in_memory(saved)))
    with pytest.raises(IsADirectoryError, match="give the name of a file"):
        optimizer.save_checkpoint(tmp_path)
    with pytest.raises(TypeError, match="could not be loaded safely"):
        optimizer.save_checkpoint(path, extra=tmp_path)


def test_too_little_disk_is_an_error_before_training(saved, tmp_path):
    size = sum(p.nbytes for p in in_memory(saved).parameters())
    with files_limited_to(size), pytest.raises(OSError, match=r"no room .* weights and gradients"):
        offloaded(saved, directory=tmp_path)
    with files_limited_to(3 * size), pytest.raises(OSError, match=r"no room .* optimizer's state"):
        optimizer_for(offloaded(saved, directory=tmp_path))


def test_a_full_disk_leaves_the_last_checkpoint_and_the_run(saved, tmp_path):
    model = offloaded(saved)
    optimizer = optimizer_for(model)
    ways = (
        lambda: optimizer.save_checkpoint(tmp_path / "state"),
        lambda: model.save_pretrained(tmp_path),
    )
    for save in ways:
        save()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    train(model, optimizer, STEPS[:1])
    for save in ways:
        with files_limited_to(10_000), pytest.raises(OSError, match="has no room for"):
            save()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    model.save_pretrained(tmp_path)
    assert weights(in_memory(tmp_path)).equal(weights(model))


def test_a_state_that_could_not_be_written_is_never_used(saved, tmp_path, monkeypatch):
    model = offloaded(saved, directory=tmp_path)
    train(model, optimizer := optimizer_for(model), STEPS[:1])

    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", fail)
        with pytest.raises(OSError, match=r"has no room for .* the training state"):
            train(model, optimizer, STEPS[1:])
    with pytest.raises((OSError, RuntimeError), match=r"no room|load the last checkpoint"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_saving_over_the_original_shards(tmp_path):
    in_memory(save_model(tmp_path / "one")).save_pretrained(
        tmp_path / "shards", max_shard_size="40KB"
    )
    model = offloaded(tmp_path / "shards")
    train(model, optimizer_for(model), STEPS[:1])
    model.save_pretrained(tmp_path / "shards")
    assert [path.name for path in tmp_path.glob("shards/model*")] == ["model.safetensors"]
    assert weights(in_memory(tmp_path / "shards")).equal(weights(model))


def test_saving_a_state_dict_that_was_converted(saved, tmp_path):
    model = offloaded(saved)
    model.save_pretrained(tmp_path, state_dict={n: t.half() for n, t in model.state_dict().items()})
    assert weights(in_memory(tmp_path)).equal(weights(model).half().float())


def run_until_killed(_, saved, directory, writes):
    """Resume from any checkpoint, and die at a given write of a checkpoint or of the state."""
    kind, left = {"checkpoint": TensorFile, "state": DiskStore}[writes[0]], iter(range(writes[1]))
    write = kind.write
    kind.write = lambda *args: (
        write(*args) if next(left, None) is not None else signal.raise_signal(9)
    )
    model = offloaded(saved, directory=directory / "work")
    optimizer, path = optimizer_for(model), directory / "state"
    for step in range(optimizer.load_checkpoint(path) if path.exists() else 0, len(STEPS)):
        train(model, optimizer, [STEPS[step]], lockstep.accumulate)
        optimizer.save_checkpoint(path, step + 1)
    return weights(model).tolist()


def test_killed_runs_end_in_the_weights_of_an_unbroken_run(saved, tmp_path):
    for writes in (("checkpoint", 300), ("state", 200)):
        assert fork(1, run_until_killed, saved, tmp_path, writes) == [DIED]
        assert (tmp_path / "state").exists()
    never = "state", 10**9
    got, want = (
        fork(1, run_until_killed, saved, tmp_path / name, never) for name in (".", "whole")
    )
    assert got == want
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"state"}
