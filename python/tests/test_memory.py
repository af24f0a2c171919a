"""Plans of memory: no batch exceeds the limit, and none recomputes much more than it must."""

import contextlib
import logging

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import lockstep
from attention_cases import copy_keys
from calls import labelled, padded
from forked import fork
from lockstep._memory import MemoryPlan, MemoryWatcher
from lockstep._memory.host import available_memory
from lockstep._memory.meters import TensorCounter, bytes_of
from lockstep._memory.optimizers import OptimizerMemory
from support import VOCABULARY, gradients, make_model

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")

CPU, KIB, MIB = torch.device("cpu"), 2**10, 2**20
FOR_TENSORS = 2 / 3  # of a small limit on a CPU


@pytest.fixture(autouse=True)
def no_room_for_fragmentation(monkeypatch):
    """These tests count tensors, so such room would only hide a batch that is too large."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")


def checkpointed(reentrant=False, **overrides):
    model = make_model(num_hidden_layers=4, **overrides).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def flags(model):
    return [layer.gradient_checkpointing for layer in model.model.layers]


def tokens(length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY, (length,), generator=generator).tolist()


def batch_of(model, lengths, **options):
    rows = [{"input_ids": tokens(length, seed)} for seed, length in enumerate(lengths)]
    return lockstep.pack_step(rows, None, model=model, check_isolation=False, **options)[0]


def measure(model, calls=None, layout=None, **options):
    def run(lengths):
        if calls is not None:
            calls.append(lengths)
        (0 * model(**batch_of(model, lengths, layout=layout)).loss).backward()

    options = {"longest": 300, "step_tokens": 600} | options
    return MemoryPlan.measure(model, run, device=CPU, **options)


def peak_of(model, batch, context):
    """Return the most bytes held in a batch's two passes, and the layers that were recomputed."""
    held = bytes_of([*model.parameters(), *(p.grad for p in model.parameters())], CPU)
    with TensorCounter(CPU) as counter, context:
        recomputed = sum(flags(model))
        model(**batch).loss.backward()
    return held + counter.peak, recomputed


@pytest.mark.parametrize(
    ("attention", "layout", "reentrant"),
    [("sdpa", None, False), ("eager", None, True), ("sdpa", "padded", False)],
)
def test_no_probe_and_no_batch_exceeds_the_limit(attention, layout, reentrant):
    model, limit = checkpointed(reentrant), 5 * MIB
    model.set_attn_implementation(attention)
    with TensorCounter(CPU) as counter:
        plan = measure(model, memory=limit, layout=layout)
    assert counter.peak + bytes_of(model.parameters(), CPU) <= FOR_TENSORS * limit
    assert plan.is_strict
    assert not gradients(model).any()

    most, counts = plan.sizes.max_tokens, []
    for size in 60, most * 2 // 3, most:
        count = -(-size // 300)
        batch = batch_of(model, [size // count] * (count - 1) + [size // count - 1], layout=layout)
        peak, recomputed = peak_of(model, batch, plan.recomputing(batch))
        assert peak <= FOR_TENSORS * limit
        counts.append(recomputed)
    assert counts[0] == 0 < counts[1] <= counts[2]
    assert peak > FOR_TENSORS * limit / 2
    assert flags(model) == [True] * 4


def test_recomputing_leaves_the_gradient_and_the_flags_as_they_were():
    model = checkpointed()
    model.model.layers[1].gradient_checkpointing = False
    plan, batch = measure(model, memory="4MiB"), batch_of(model, [20, 30])
    model(**batch).loss.backward()
    want = gradients(model)
    model.zero_grad()
    with contextlib.suppress(KeyboardInterrupt), plan.recomputing(batch):
        model(**batch).loss.backward()
        during = flags(model)
        raise KeyboardInterrupt
    assert during == [False] * 4
    assert flags(model) == [True, False, True, True]
    torch.testing.assert_close(gradients(model), want)
    with plan.recomputing(batch | {"pixel_values": torch.zeros(1, 3, 2, 2)}):
        assert flags(model) == [True, False, True, True]


def test_without_checkpointing_batches_shrink_and_no_layer_is_recomputed():
    model = make_model(num_hidden_layers=4).train()
    plan = measure(model, memory=4 * MIB)
    batch = batch_of(model, [plan.sizes.max_tokens // 2] * 2)
    peak, recomputed = peak_of(model, batch, plan.recomputing(batch))
    assert 2 * MIB < peak <= FOR_TENSORS * 4 * MIB
    assert recomputed == 0


def test_checkpoints_that_cannot_be_switched_get_room_for_their_scores():
    model = make_model(num_hidden_layers=4).train()
    model.set_attn_implementation("eager")
    for layer in model.model.layers:
        layer.self_attn, layer.mlp = map(checkpoint_wrapper, (layer.self_attn, layer.mlp))
    plan = measure(model, memory=6 * MIB, longest=5000, step_tokens=100)
    batch = batch_of(model, [plan.sizes.max_tokens])
    assert MIB < peak_of(model, batch, plan.recomputing(batch))[0] <= FOR_TENSORS * 6 * MIB


def test_copies_of_shared_keys_count(monkeypatch):
    copy_keys(monkeypatch)
    model, prompt = checkpointed(sliding_window=1000, family="mistral"), tokens(150)
    plan = measure(model, memory=5 * MIB)
    rows = [{"input_ids": [*prompt, number, 1]} for number in range(1, 31)]
    options = {"model": model, "check_isolation": False, "group_size": 30, "share_prefixes": True}
    (shared,) = lockstep.pack_step(rows, None, **options)
    plain = batch_of(model, [shared["input_ids"].numel()])
    peak, recomputed = peak_of(model, shared, plan.recomputing(shared))
    assert peak <= FOR_TENSORS * 5 * MIB
    assert recomputed > peak_of(model, plain, plan.recomputing(plain))[1]


def test_the_default_limit_is_an_estimate_and_its_probes_cost_less_than_a_step():
    calls = []
    plan = measure(checkpointed(), calls, step_tokens=2000, longest=100)
    assert not plan.is_strict
    assert plan.sizes.max_tokens > 2000 > sum(map(sum, calls))
    assert max(map(max, calls)) <= 100
    assert "no layer is recomputed" in str(plan)


def test_what_cannot_be_measured_gets_the_trainers_own_batches():
    model, calls = checkpointed(), []
    plan = measure(model, calls, is_compiled=True, own_tokens=900)
    with plan.recomputing(batch_of(model, [5, 6])):
        assert flags(model) == [True] * 4
    assert plan.sizes.max_tokens == 900
    assert not calls


def test_max_tokens_is_the_only_size_and_no_clock_decides():
    first, second = (measure(checkpointed(), max_tokens=128) for _ in range(2))
    assert first.sizes == second.sizes
    assert [size.tokens for size in first.sizes.ranges] == [128]
    assert first.is_strict


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        (300 * KIB, r"memory is 307,200 bytes, but training needs at least [\d,]+ bytes"),
        ("2G", "not a size"),
    ],
)
def test_a_limit_that_cannot_work_is_refused_before_any_probe(memory, message):
    model, calls = checkpointed(), []
    with pytest.raises(ValueError, match=message):
        measure(model, calls, memory=memory, optimizer=torch.optim.AdamW(model.parameters()))
    assert not calls


def eight_bit(parameters):
    return pytest.importorskip("bitsandbytes").optim.AdamW(parameters, optim_bits=8)


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
        lambda parameters: torch.optim.AdamW(parameters, foreach=True),
        lambda parameters: torch.optim.AdamW(parameters, amsgrad=True),
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
        torch.optim.Adafactor,
        eight_bit,
    ],
)
def test_an_optimizer_is_known_before_its_first_step(make):
    parameters = [torch.nn.Parameter(torch.ones(256, width)) for width in [512] + [128] * 8]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer, slack = make(parameters), 0.05 * bytes_of(parameters, CPU)
    memory = OptimizerMemory(optimizer, CPU)
    pending, scratch = memory.needs()
    with TensorCounter(CPU) as counter:
        optimizer.step()
    assert pending == pytest.approx(counter.level, abs=slack)
    if make is not eight_bit:  # Its kernels for a CPU are made of many operators.
        assert counter.peak - slack <= pending + scratch <= counter.peak + parameters[0].nbytes
    assert memory.needs() == (0, scratch) or not optimizer.state


def test_an_optimizer_that_cannot_be_tried_counts_as_adam():
    class NeedsAModel(torch.optim.SGD):
        def __init__(self, model):
            super().__init__(model.parameters())

    optimizer = NeedsAModel(torch.nn.Linear(10, 10, bias=False))
    assert OptimizerMemory(optimizer, CPU).needs() == (800, 400)


@pytest.mark.parametrize(
    ("membership", "directory", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "5:cpu:/\n4:memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_limit_of_an_enclosing_cgroup_counts(tmp_path, membership, directory, names):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    for place, most in (directory, "9000"), (f"{directory}/step", "max"):
        (group := tmp_path / "sys/fs/cgroup" / place).mkdir(parents=True)
        (group / names[0]).write_text(most)
        (group / names[1]).write_text("5000")
        (group / "memory.stat").write_text(f"anon 4000\n{names[2]} 700\n")
    assert available_memory(tmp_path) == 4700


@pytest.mark.parametrize("packs", [False, True])
def test_a_watcher_keeps_what_fits_beside_a_loss_of_the_users_own(packs):
    model, limit = checkpointed(), 11 * MIB
    if packs:
        lockstep.pack_model(model)
    watcher, counts = MemoryWatcher(model, memory=limit, device=CPU), []
    for number, width in enumerate([60, 60, 50, 140, 30, 140, 60]):
        batch = padded([tokens(width // part, number + part) for part in (1, 2, 1, 3)])
        with TensorCounter(CPU) as counter, watcher.around(batch):
            counts.append(sum(flags(model)))
            first, second = (model(**batch, use_cache=False).logits for _ in range(2))
            losses = (first.softmax(-1) * second.log_softmax(-1)).sum(-1)
            losses[batch["attention_mask"] == 1].mean().backward()
        assert counter.peak + 2 * bytes_of(model.parameters(), CPU) <= FOR_TENSORS * limit
    assert counts[0] == 4
    assert counts[2] == counts[4] == counts[6] == 0 < counts[5]
    assert counts[5] < 4
    assert flags(model) == [True] * 4


def test_a_probe_that_shares_prefixes_does_not_understate_what_a_waiting_batch_holds():
    model, found = lockstep.pack_model(checkpointed()), []
    for seeds in (1, 2, 3, 4), (1, 1, 1, 1):
        batch = padded([tokens(60 - seed, seed) for seed in seeds])
        model(**batch, use_cache=False)  # The model's check must not be a part of the probe.
        watcher = MemoryWatcher(model, memory=11 * MIB, device=CPU)
        with next(watcher.groups([batch])).context:
            model.model(**batch, use_cache=False).last_hidden_state[:, :50].sum().backward()
        found.append(watcher._profile.waiting_bytes(1000))
    assert found[1] >= 0.9 * found[0]


def test_a_watcher_says_when_a_micro_batch_cannot_fit(caplog):
    model, batch = checkpointed(), labelled(padded([tokens(200)] * 4))
    watcher = MemoryWatcher(model, memory=MIB, device=CPU)
    with caplog.at_level(logging.WARNING, "lockstep"), watcher.around(batch):
        model(**batch).loss.backward()
    assert "lower per_device_train_batch_size" in caplog.text


def plan_on_a_rank(rank, is_sharded):
    model = checkpointed()
    # Recomputing a layer gathers the weights of a sharded part of it again.
    parts = [part for layer in model.model.layers for part in (layer.self_attn, layer)]
    for module in (*parts, model) if is_sharded else ():
        fully_shard(module)

    def batch(lengths):
        return labelled(padded([tokens(length) for length in lengths])) | {"use_cache": False}

    plan = MemoryPlan.measure(
        model,
        lambda lengths: (0 * model(**batch(lengths)).loss).backward(),
        longest=200,
        step_tokens=300,
        memory=(4 + 4 * rank) * MIB,
        optimizer=torch.optim.AdamW(model.parameters()),
        device=CPU,
        group=dist.group.WORLD,
    )
    counts, own = [], batch([150, 150] if rank else [10, 10])
    for in_step in False, True:
        with plan.recomputing(own, in_step):
            counts.append(sum(flags(model)))
            model(**own).loss.backward()
    return plan.sizes, str(plan), counts


def plans_on_a_rank(rank):
    return [plan_on_a_rank(rank, False), plan_on_a_rank(rank, True)]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this FSDP2 needs a GPU")
def test_ranks_agree_on_the_plan_and_recompute_alike_when_asked_or_sharded():
    ((*first, few), first_sharded), ((*second, many), second_sharded) = fork(2, plans_on_a_rank)
    assert first == second
    assert "4.0 MiB" in first[1]
    assert few[0] == 0 < few[1] == many[0] == many[1]
    assert first_sharded == second_sharded
    assert min(first_sharded[2]) > 0
