"""When an offloaded model makes a plan, keeps it and departs from it."""

import itertools
import json
import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lockstep
from offloading import (
    ALL,
    BUDGET,
    X,
    bytes_read,
    drop_from_cache,
    in_memory,
    on_meta,
    planned,
    save,
)


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "model.safetensors")


@pytest.fixture
def model(file):
    return in_memory(file)


@pytest.fixture
def offloaded(file):
    return planned(file)


orders = st.lists(st.sampled_from(ALL), max_size=12)


@settings(max_examples=15)
@given(
    st.integers(550_000, 4_500_000),
    st.lists(st.tuples(orders, st.integers(1, 3), st.booleans()), min_size=1, max_size=4),
)
def test_any_calls_at_any_budget_give_the_same_values_and_gradients(
    tmp_path_factory, budget, calls
):
    file = save(tmp_path_factory.getbasetemp() / "any.safetensors")
    model, offloaded = in_memory(file), lockstep.offload(on_meta(), file, budget=budget)
    for order, times, cold in calls * 2:
        for _ in range(times):
            if cold:
                drop_from_cache(file)
            x = X.clone().requires_grad_()
            found, expected = offloaded(order, x), model(order, x)
            assert torch.equal(found, expected)
            assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected)))


def test_the_plan_keeps_most_of_the_budget_resident(offloaded, model):
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert size - BUDGET <= bytes_read(offloaded, ALL) <= size - BUDGET / 2
    assert offloaded.offload_stats.seconds_stalled > 0


def test_a_model_that_fits_is_read_once_and_needs_no_plan(file, model):
    offloaded = lockstep.offload(on_meta(), file, budget="1TB")
    assert bytes_read(offloaded, ALL, ALL[::-1], ALL) == sum(p.nbytes for p in model.parameters())
    assert offloaded.offload_stats.plans == 0


def test_a_shorter_branch_keeps_the_plan_until_it_becomes_the_rule(offloaded):
    whole, short = bytes_read(offloaded, ALL), (0, 2, 3, 7)
    assert bytes_read(offloaded, *[short, ALL] * 3) <= 6 * whole
    assert offloaded.offload_stats.plans == 1
    bytes_read(offloaded, *[(0, 2)] * 4)
    assert (bytes_read(offloaded, (0, 2)), offloaded.offload_stats.plans) == (0, 2)


def test_layers_called_in_turn_count_as_one_call(offloaded):
    usual, stats = bytes_read(offloaded, ALL), offloaded.offload_stats
    before = stats.bytes_read
    for block in [*offloaded.blocks] * 2:
        block(X)
    assert (stats.bytes_read - before, stats.plans) == (2 * usual, 1)


def test_an_exception_costs_no_new_plan(offloaded, model):
    usual = bytes_read(offloaded, ALL)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        offloaded((0, 1, 2, lambda x: x[:, :5], 3))
    assert torch.equal(offloaded(), model())
    assert (bytes_read(offloaded, ALL), offloaded.offload_stats.plans) == (usual, 1)


def test_a_slow_first_call_reports_its_progress(file, monkeypatch, capsys):
    monkeypatch.setattr(time, "perf_counter", itertools.count(step=60).__next__)  # A slow disk.
    offloaded = lockstep.offload(on_meta(), file, budget=BUDGET)
    offloaded()
    assert "first call has read 0.0 of 0.0 GB" in capsys.readouterr().err
    offloaded()
    assert not capsys.readouterr().err


def test_a_trace_and_a_report_are_saved(offloaded, file, tmp_path):
    trace, report = tmp_path / "trace.json", tmp_path / "plan.html"
    lockstep.save_offload_plan(offloaded, trace=trace, report=report)
    steps = json.loads(trace.read_text())["steps"]
    assert steps[1] == ["blocks.0.2.bias", "blocks.0.2.weight"]
    command = [
        sys.executable,
        "-m",
        "lockstep",
        "offload",
        trace,
        "--budget",
        str(BUDGET),
        "--align",
        "64",
    ]
    subprocess.run([*command, "--report", tmp_path / "theirs.html"], check=True)
    theirs = (tmp_path / "theirs.html").read_text()
    assert report.read_text() == theirs.replace(str(trace), "Blocks").replace(trace.name, "Blocks")
    with pytest.raises(ValueError, match="the model has no plan"):
        lockstep.save_offload_plan(lockstep.offload(on_meta(), file, budget=BUDGET), trace=trace)
