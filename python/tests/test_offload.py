"""Offloading a plain module: leaving the plan, faults, refusals and the budget."""

import copy
import gc
import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import lockstep
from lockstep._offload import streamer
from lockstep._offload.checkpoint import open_checkpoint
from lockstep._offload.tensor import OffloadedTensor
from lockstep._planner import find_binary

linux = pytest.mark.skipif(sys.platform != "linux", reason="maps and direct reads are for Linux")

WIDTH = 256
HIDDEN = [300, 8, 512, 260, 40, 400, 300, 280]  # most are large enough to be read in whole pages
ALL = tuple(range(len(HIDDEN)))
X = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))
BUDGET = 2_200_000  # about half


class Blocks(nn.Module):
    """Runs its blocks in any order. Anything else in the order is called."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, n), nn.Tanh(), nn.Linear(n, WIDTH)) for n in HIDDEN
        )

    def forward(self, order=ALL, x=X):
        for item in order:
            x = x + self.blocks[item](x) if isinstance(item, int) else item(x)
        return x


def on_meta(build=Blocks):
    with torch.device("meta"):
        return build().requires_grad_(False)


def save(path, build=Blocks, seed=0):
    torch.manual_seed(seed)
    save_file(build().state_dict(), path)
    return path


def in_memory(path, build=Blocks):
    model = on_meta(build)
    model.load_state_dict(load_file(path), assign=True)
    return model


@pytest.fixture(scope="module")
def shared_file(tmp_path_factory):
    return save(tmp_path_factory.mktemp("blocks") / "model.safetensors")


@pytest.fixture(scope="module")
def model(shared_file):
    return in_memory(shared_file)


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "model.safetensors")


@pytest.fixture
def offloaded(file):
    """A model that has its plan."""
    offloaded = lockstep.offload(on_meta(), file, budget=BUDGET)
    offloaded(), offloaded()
    return offloaded


def drop_from_cache(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        if sys.platform == "linux":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read(offloaded, *orders):
    before = offloaded.offload_stats.bytes_read
    for order in orders:
        offloaded(order)
    return offloaded.offload_stats.bytes_read - before


orders = st.lists(st.sampled_from(ALL), max_size=12)


@settings(max_examples=15)
@given(
    st.integers(550_000, 4_500_000),
    st.lists(st.tuples(orders, st.integers(1, 3), st.booleans()), min_size=1, max_size=4),
)
def test_any_calls_at_any_budget_give_the_same_values_and_gradients(
    model, tmp_path_factory, budget, calls
):
    file = save(tmp_path_factory.getbasetemp() / "any.safetensors")
    offloaded = lockstep.offload(on_meta(), file, budget=budget)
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


def interrupted(action, files):
    """Yield after each try of an action, with Ctrl-C at each place where Python looks for it."""
    places = set()

    def interrupt(frame, event, _):
        place = frame.f_code, frame.f_lasti
        watched = re.search(files, frame.f_code.co_filename)
        if watched and event in ("call", "c_return") and place not in places:
            places.add(place)
            raise KeyboardInterrupt

    tried = -1
    while tried < len(places):
        tried = len(places)
        try:
            sys.setprofile(interrupt)
            action()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        yield
    assert tried > 20


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_leaves_the_model_correct(file, model):
    offloaded = lockstep.offload(on_meta(), file, budget=600_000)
    order, expected = (0, 2), model((0, 2))
    offloaded(order), offloaded(order)
    for _ in interrupted(lambda: offloaded(order), r"_offload/|/threading\.py"):
        assert torch.equal(offloaded(order), expected)


@linux
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_leaves_no_file_open(file):
    for _ in interrupted(lambda: open_checkpoint(file), "_offload/"):
        pass
    gc.collect()
    assert file not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]


def test_compiled_code_that_asks_for_a_pointer_is_refused(offloaded):
    weight = offloaded.blocks[0][0].weight
    for tensor in weight, weight.T[1:]:
        with pytest.raises(RuntimeError, match=r"blocks\.0\.0\.weight is offloaded, so it has no"):
            torch.utils.dlpack.to_dlpack(tensor.detach())


def test_what_changes_nothing_is_allowed(offloaded, model):
    offloaded.to("cpu:0").load_state_dict(model.state_dict())
    assert {type(parameter) for parameter in offloaded.parameters()} == {OffloadedTensor}
    assert torch.equal(offloaded(), model())


def test_a_compiled_model_runs_eagerly(offloaded, model):
    graphs = []
    compiled = torch.compile(offloaded, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(compiled(), model())
    assert not graphs


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_refused_and_does_not_hang(offloaded):
    if (child := os.fork()) == 0:
        try:
            signal.alarm(20)
            offloaded()
        except RuntimeError as error:
            os._exit(7 if "forked process" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_an_operator_that_reaches_for_another_weight_is_refused_and_does_not_hang(offloaded, model):
    first, second, *_ = offloaded.parameters()

    @torch.library.custom_op("test_offload::sum_both", mutates_args=())
    def sum_both(weight: torch.Tensor) -> torch.Tensor:
        return weight.sum() + second.sum()

    with pytest.raises(RuntimeError, match="not among its arguments"):
        sum_both(first)
    assert torch.equal(offloaded(), model())


def test_threads_share_a_model(offloaded, model):
    calls = [ALL, ALL[::-1], (3, 3, 0)] * 4
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(offloaded, calls), map(model, calls)))


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(100_000))


@pytest.mark.parametrize("damage", [cut, overwrite])
@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize("calls", [0, 3])
def test_a_changed_checkpoint_is_an_error(file, damage, cold, calls):
    os.utime(file, (0, 0))  # as the clock may not have ticked since it was written
    offloaded = lockstep.offload(on_meta(), file, budget=BUDGET)
    for _ in range(calls):
        if cold:
            drop_from_cache(file)
        offloaded()
    damage(file)
    for _ in range(2):
        with pytest.raises(OSError, match=r"model\.safetensors was cut or changed"):
            offloaded()


@linux
def test_a_writer_waits_for_the_operator_that_reads_a_mapping(offloaded, file):
    """Otherwise that operator would die of SIGBUS."""
    writers = []

    @torch.library.custom_op("test_offload::slow_sum", mutates_args=())
    def slow_sum(weight: torch.Tensor) -> torch.Tensor:
        if not writers and any(weight.data_ptr() in mapped for mapped in mappings(file)):
            writers.append(subprocess.Popen(["sh", "-c", ': > "$0"', file]))
            with pytest.raises(subprocess.TimeoutExpired):
                writers[0].wait(0.3)
        return weight.sum()

    def read_all():
        for weight in offloaded.parameters():
            slow_sum(weight)
            if writers:
                writers[0].wait()

    if not mappings(file):
        pytest.skip("this file system grants no leases, so nothing is mapped")
    with pytest.raises(OSError, match="was cut or changed"):
        read_all(), read_all()


def test_a_checkpoint_that_is_replaced_or_only_opened_still_serves(offloaded, file, model):
    with open(file, "r+b"):
        assert torch.equal(offloaded(), model())
    save(file.with_name("new"), seed=1).rename(file)
    assert torch.equal(offloaded(), model())


def mappings(path):
    lines = Path("/proc/self/maps").read_text().splitlines()
    bounds = [re.split("[- ]", line)[:2] for line in lines if line.endswith(str(path))]
    return [range(int(start, 16), int(stop, 16)) for start, stop in bounds]


@linux
def test_mappings_end_with_their_slots_and_not_with_a_garbage_collection(file):
    mapped = []

    def measure(x):
        mapped.append(sum(map(len, mappings(file))))
        return x

    gc.disable()
    try:
        offloaded = lockstep.offload(on_meta(), file, budget=BUDGET)
        for _ in range(4):
            offloaded([item for block in ALL for item in (block, measure)])
    finally:
        gc.enable()
    assert max(mapped) <= BUDGET


def test_a_deleted_model_leaves_no_thread(file):
    before = set(threading.enumerate())
    offloaded = lockstep.offload(on_meta(), file, budget=BUDGET)
    offloaded()
    (reader,) = set(threading.enumerate()) - before
    del offloaded
    gc.collect()
    assert not reader.is_alive()


def test_a_slow_first_call_reports_its_progress(file, monkeypatch, capsys):
    monkeypatch.setattr(streamer, "_SILENCE", 0)
    offloaded = lockstep.offload(on_meta(), file, budget=BUDGET)
    offloaded()
    assert "first call has read 0.0 of 0.0 GB" in capsys.readouterr().err
    offloaded()
    assert not capsys.readouterr().err


def test_a_table_larger_than_the_budget_is_read_by_rows(tmp_path):
    def build():
        return nn.Embedding(1000, 16)

    file = save(tmp_path / "table.safetensors", build)
    offloaded = lockstep.offload(on_meta(build), file, budget=1000)
    indices = torch.tensor([[5, 999, 6], [0, 5, 7]])
    for lookup in (indices, indices.int(), indices[:0], indices[0, 0]):
        assert torch.equal(offloaded(lookup), in_memory(file, build)(lookup))
    assert offloaded.offload_stats.bytes_read == (5 + 5 + 0 + 1) * 16 * 4
    for row in (-1, 1000):
        with pytest.raises(IndexError, match="weight has 1,000 rows, and no row"):
            offloaded(torch.tensor([3, row]))
    with pytest.raises(ValueError, match="a budget of 1,000 bytes cannot hold weight"):
        offloaded.weight.sum()
    assert torch.equal(offloaded.weight.clone(), in_memory(file, build).weight)


def test_a_small_budget_is_told_the_least_that_works(file, model):
    budget, refusals, meta = 1000, [], on_meta()
    for _ in range(3):  # the largest weight is known at once, and the largest step later
        try:
            found = lockstep.offload(meta, file, budget=budget)()
        except ValueError as error:
            refusals.append(str(error))
            budget = int(str(error).split()[-1].replace(",", ""))
            meta = meta if len(refusals) == 1 else on_meta()
    assert "cannot hold blocks.2.0.weight\n" in refusals[0]
    assert "cannot hold blocks.2.0.bias and blocks.2.0.weight\n" in refusals[1]
    assert torch.equal(found, model())
    assert budget < (WIDTH + 1) * 512 * 4 + 3 * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.T[3:, ::2].unsqueeze(0),
        lambda w: w.data.chunk(3)[1],
        lambda w: w.T.reshape(-1),
        lambda w: w.as_strided((4, 4), (7, 2), 5),
        lambda w: w.view(torch.int32),
        lambda w: w.unsafe_split(100)[1],
        lambda w: w.half().T,
        lambda w: w.double().add_(1),
        lambda w: X.type_as(w),
        lambda w: torch.cat([w, w]),
        lambda w: torch.max(w, 0).values,
        lambda w: torch.tensor(w[0].tolist()),
        lambda w: torch.tensor(w.numpy()),
    ],
)
def test_what_is_made_from_a_weight_outlasts_its_slot(shared_file, model, use, mode):
    offloaded = lockstep.offload(on_meta(), shared_file, budget=600_000)
    with mode():
        made = use(offloaded.blocks[0][0].weight)
        offloaded.blocks[2](X)
        assert torch.equal(made, use(model.blocks[0][0].weight.clone()))


def test_two_offloaded_models_meet_in_one_operator(offloaded, file):
    other = lockstep.offload(on_meta(), file, budget=BUDGET)
    assert all(map(torch.equal, offloaded.parameters(), other.parameters()))


def test_copies_are_ordinary_tensors(offloaded, model):
    saved = io.BytesIO()
    torch.save(offloaded.state_dict(), saved)
    saved.seek(0)
    torch.testing.assert_close(torch.load(saved), model.state_dict(), rtol=0, atol=0)

    with pytest.raises(ValueError, match="read-only"):
        offloaded.blocks[0][0].weight.numpy()[:] = 0

    block = copy.deepcopy(offloaded.blocks[1]).requires_grad_()
    block(X).sum().backward()
    assert type(block[0].weight) is nn.Parameter
    assert block[0].weight.grad.any()


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: m.requires_grad_()().sum().backward(), "cannot be trained"),
        (lambda m: m.blocks[0][0].weight.add_(1), "cannot be changed"),
        (lambda m: m.blocks[0][0].weight.data[0].zero_(), "cannot be changed"),
        (lambda m: torch.neg(X[0], out=m.blocks[0][2].bias), "cannot be changed"),
        (lambda m: torch._foreach_zero_(list(m.parameters())), "cannot be changed"),
        (lambda m: m.load_state_dict(Blocks().state_dict()), "cannot be changed"),
        (lambda m: m.half(), "cannot be changed, converted or moved"),
        (lambda m: m.double(), "cannot be changed, converted or moved"),
        (lambda m: save_file(m.state_dict(), "/no/such/directory"), "has no memory to save"),
    ],
)
def test_training_changing_and_saving_are_refused(shared_file, model, misuse, message):
    offloaded = lockstep.offload(on_meta(), shared_file, budget=BUDGET)
    with pytest.raises(RuntimeError, match=rf"blocks\.\S+ is offloaded, so it {message}"):
        misuse(offloaded)
    assert torch.equal(offloaded.to("cpu")(), model())


def test_a_parameter_in_memory_keeps_its_value_and_trains(file):
    meta = on_meta()
    head = meta.blocks[7][2] = nn.Linear(HIDDEN[7], WIDTH)
    weight, before = head.weight, head.weight.clone()
    lockstep.offload(meta, file, budget=BUDGET)().sum().backward()
    assert head.weight is weight
    assert torch.equal(weight, before)
    assert weight.grad.any()


def test_a_trace_and_a_report_are_saved(offloaded, file, tmp_path):
    trace, report = tmp_path / "trace.json", tmp_path / "plan.html"
    lockstep.save_offload_plan(offloaded, trace=trace, report=report)
    steps = json.loads(trace.read_text())["steps"]
    assert steps[1] == ["blocks.0.2.bias", "blocks.0.2.weight"]
    command = [find_binary(), "offload", trace, "--budget", str(BUDGET), "--align", "64"]
    subprocess.run([*command, "--report", tmp_path / "theirs.html"], check=True)
    theirs = (tmp_path / "theirs.html").read_text()
    assert report.read_text() == theirs.replace(str(trace), "Blocks").replace(trace.name, "Blocks")
    with pytest.raises(ValueError, match="the model has no plan"):
        lockstep.save_offload_plan(lockstep.offload(on_meta(), file, budget=BUDGET), trace=trace)
