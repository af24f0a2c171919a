"""Ranks share an offloaded training state, and a checkpoint resumes on any number of them."""

import pytest
import torch

import lockstep
import offloading
from forked import error_of, fork
from offloaded_training import (
    assert_same_update,
    in_memory,
    loop,
    offloaded,
    optimizer_for,
    save_model,
    steps,
    train,
    weights,
)

STEPS = steps(4, batches=6)
# For each step, the batches of each of three ranks, as the blocks that each batch runs.
PATHS = [
    [[offloading.ALL], [(7, 3), (3, 7, 0)], [(1,)]],
    [[(2, 2)], [], [(5,), (4,), (6,)]],
    [[(0, 1)], [(0, 1)], [(1, 0)]],
]


def untied(model):
    """Give a model an ordinary head, which only the first rank initializes as the others should."""
    is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone() * is_first)
    return model


def share(rank, ranks, some_steps):
    return [batches[rank::ranks] for batches in some_steps]


def first_half(rank, directory):
    model = untied(offloaded(directory / "model", 2.5, directory=directory))
    optimizer = optimizer_for(model)
    history = train(model, optimizer, share(rank, 2, STEPS[:2]), lockstep.accumulate)
    optimizer.save_checkpoint(directory / "half", extra={"step": 2})
    if rank == 0:  # The other rank serves this evaluation from within its next call.
        with torch.no_grad():
            model(**STEPS[0][0])
    train(model, optimizer, share(rank, 2, STEPS[2:]), loop)
    model.save_pretrained(directory / "two ranks")
    mismatch = error_of(optimizer.step if rank else lambda: model.save_pretrained(directory / "x"))
    (directory / "file").touch()
    unwritable = error_of(lambda: optimizer.save_checkpoint(directory / "file" / "x"))
    return history.tolist(), mismatch, unwritable


def second_half(rank, directory, ranks):
    model = untied(offloaded(directory / "model", 4))
    optimizer = optimizer_for(model, lr=5.0, eps=1.0)
    assert optimizer.load_checkpoint(directory / "half") == {"step": 2}
    train(model, optimizer, share(rank, ranks, STEPS[2:]), lockstep.accumulate)
    model.save_pretrained(directory / f"resumed on {ranks}")


def on_paths(model, batches):
    for order in batches:
        model(order).square().mean().backward()


def on_three_ranks(rank, directory):
    second_half(rank, directory, 3)
    results = []
    for passes in (
        on_paths,
        lambda m, b: lockstep.accumulate(m, b, lambda m, o: m(o).square().mean()),
    ):
        path = directory / "blocks.safetensors"
        model = lockstep.offload(offloading.on_meta(), path, budget="3MB", train=True)
        optimizer = optimizer_for(model.requires_grad_(), lr=1e-2, eps=1e-4, max_grad_norm=0.1)
        for by_rank in PATHS:
            passes(model, by_rank[rank])
            optimizer.step()
            optimizer.zero_grad()
        results.append(weights(model).tolist())
        optimizer.step()  # A rank that has finished reading must serve those that have not.
    return results


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    save_model(directory / "model", intermediate_size=47)  # Some weights do not divide evenly.
    offloading.save(directory / "blocks.safetensors")
    return directory


@pytest.fixture(scope="module")
def two_ranks(directory):
    return fork(2, first_half, directory)


@pytest.fixture(scope="module")
def three_ranks(directory, two_ranks):
    return fork(3, on_three_ranks, directory)


def test_any_number_of_ranks_trains_as_one_in_memory(directory, two_ranks, three_ranks):
    plain = in_memory(directory / "model")
    before, history = weights(plain), train(plain, optimizer_for(plain), STEPS)
    losses, norms = torch.tensor([each for each, *_ in two_ranks]).unbind(-1)
    torch.testing.assert_close(losses.mean(0), history[:2, 0])
    torch.testing.assert_close(norms, history[:2, 1].expand(2, -1))
    second_half(0, directory, 1)
    for name in ("two ranks", "resumed on 1", "resumed on 3"):
        assert_same_update(weights(in_memory(directory / name)), weights(plain), before)


def test_ranks_may_take_different_paths_through_the_model(directory, three_ranks):
    plain = offloading.in_memory(directory / "blocks.safetensors").requires_grad_()
    before, optimizer = weights(plain), optimizer_for(plain, lr=1e-2, eps=1e-4)
    for by_rank in PATHS:
        for batches in by_rank:
            for order in batches:
                (plain(order).square().mean() / 3).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    for results in three_ranks:
        for got in results:
            assert_same_update(torch.tensor(got), weights(plain), before)


def test_ranks_fail_together(two_ranks):
    for _, mismatch, unwritable in two_ranks:
        assert "rank 0 has called save_pretrained, but rank 1 has called step" in mismatch
        assert "File exists" in unwritable


def test_ranks_that_are_not_connected_are_refused(directory, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    model = lockstep.offload_pretrained(directory / "model", budget="1MB", train=True)
    with pytest.raises(RuntimeError, match="distributed is not initialized"):
        optimizer_for(model)
