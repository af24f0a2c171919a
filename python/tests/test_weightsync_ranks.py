"""Random layouts and failures, on real ranks."""

import math
import os
import random
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from forked import DIED, error_of, fork
from lockstep import WeightSync
from lockstep._upstream.torch import model_weights
from lockstep._weightsync import executor, messages
from lockstep._weightsync.transport import diagnosis, group, shared_memory
from lockstep.layouts import Slice

DTYPES = [
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float64, torch.float64),
    (torch.int16, torch.int16),
    (torch.float8_e4m3fn, torch.float8_e4m3fn),
    (torch.bool, torch.bool),
]


def random_box(draw, shape):
    return tuple(slice(*sorted(draw.sample(range(n + 1), 2))) for n in shape)


def random_tiling(draw, box, cuts):
    if not box or not cuts:
        return [box]
    d = draw.randrange(len(box))
    middle = draw.randint(box[d].start, box[d].stop)
    halves = slice(box[d].start, middle), slice(middle, box[d].stop)
    return [
        b for half in halves for b in random_tiling(draw, (*box[:d], half, *box[d + 1 :]), cuts - 1)
    ]


def stored(values, strided):
    """Return a copy that is contiguous, or else every other element of a larger tensor."""
    if not strided:
        return values.clone(memory_format=torch.contiguous_format)
    return torch.stack([values, values], dim=-1)[..., 0]


def pretend_machines(rank, ranks_on_each):
    """Ranks of one machine share memory, and the others use gloo."""
    shared_memory.machine_id = lambda: str(rank // ranks_on_each)


def random_slices(rank, seeds, ranks_on_each=(1, 2, 4)):
    """Any rank may hold or want any boxes, of which those that it wants may overlap."""
    transfers, model_weights.live_modules = 0, list  # There are none, and searching takes time.
    for seed in seeds:
        draw, send, receive, checks = random.Random(seed), {}, {}, []
        torch.manual_seed(seed)
        messages.OWN_MESSAGE_BYTES = draw.choice([1, 40, 1 << 20])
        pretend_machines(rank, draw.choice(ranks_on_each))
        shared_memory.SLOT_BYTES, shared_memory.MIN_SHARED_BYTES = (
            draw.choice([7, 500]),
            draw.choice([1, 20]),
        )
        for name in "abcd":
            shape = [draw.randint(1, 9) for _ in range(draw.randint(0, 3))]
            sent, received = draw.choice(DTYPES)
            whole = (torch.randn(shape) * 50).to(sent)
            for box in random_tiling(draw, tuple(slice(0, n) for n in shape), draw.randint(0, 3)):
                for holder in draw.sample(range(4), draw.randint(1, 2)):
                    piece = Slice(
                        stored(whole[box], draw.random() < 0.3), shape, [s.start for s in box]
                    )
                    if holder == rank:
                        send.setdefault(name, []).append(piece)
            boxes = [random_box(draw, shape) for _ in range(draw.randint(1, 3))]
            for box in [*boxes, tuple(slice(0, n) for n in shape)]:
                for receiver in draw.sample(range(4), draw.randint(1, 4) if box in boxes else 1):
                    want = whole[box].to(received)
                    got = stored(torch.zeros_like(want), draw.random() < 0.3)
                    if receiver == rank:
                        receive.setdefault(name, []).append(
                            Slice(got, shape, [s.start for s in box])
                        )
                        checks.append((got, want))
        size = draw.choice([24, 100, 1000])
        sync = WeightSync(send=send, receive=receive, bucket_size=size, deltas=True)
        for _ in range(2):  # the second offers deltas, against weights that some ranks have lost
            sync.run(verify=seed % 2 == 0)
            for got, want in checks:
                assert torch.equal(got.double(), want.double()), f"seed {seed}"
                if rank == seed % 4:
                    got.zero_()
        transfers += sync.summary["transfers"]
    return transfers


def test_random_slices_arrive_exactly():
    assert min(fork(4, random_slices, range(30))) > 300


def random_dtensors(rank, seeds):
    """PyTorch's own distribute_tensor says what each rank should have."""
    grids = [[0, 1, 2], [3], [[0, 1], [2, 3]], [[3, 1], [0, 2]], [1, 2, 3], [0, 1, 2, 3]]
    meshes = [DeviceMesh("cpu", grid) for grid in grids]
    send, receive, wanted = {}, {}, {}
    for seed in seeds:
        draw = random.Random(seed)
        shape = [draw.randint(1, 13) for _ in range(draw.randint(1, 3))]
        whole = torch.arange(1.0, math.prod(shape) + 1).view(shape)
        for state in (send, wanted):
            mesh = draw.choice(meshes)
            options = [Replicate(), *map(Shard, range(len(shape)))]
            placements = [draw.choice(options) for _ in range(mesh.ndim)]
            if mesh.ndim == 2 and draw.random() < 0.4:
                placements = [_StridedShard(0, split_factor=2), Shard(0)]
            state[str(seed)] = distribute_tensor(
                whole.clone(), mesh, placements, src_data_rank=None
            )
        receive[str(seed)] = distribute_tensor(whole * 0, mesh, placements, src_data_rank=None)
    WeightSync(send=send, receive=receive).run()
    return [
        name
        for name in wanted
        if not torch.equal(receive[name].to_local(), wanted[name].to_local())
    ]


def test_random_dtensors_on_any_meshes_arrive_exactly():
    assert fork(4, random_dtensors, range(300)) == [[]] * 4


def refusals(rank):
    """Rank 0 sends, rank 1 receives, and rank 2 only has to hear of it."""
    mesh, ones = DeviceMesh("cpu", [0]), torch.ones(4)
    target = torch.zeros(4)
    cases = {
        "missing": ({"a": ones}, {"a": target, "b": target[:2]}),
        "unused": ({"a": ones, "v_head": ones + 1}, {"a": target}),
        "renamed": ({"module.layer": ones}, {"layer": target}),
        "shape": ({"a": ones}, {"a": target[:2]}),
        "dtype": ({"a": ones.long()}, {"a": target}),
        "gap": ({"a": Slice(ones[:3], [4], [0])}, {"a": target}),
        "tie": ({"a": ones, "b": ones + 1}, {"a": target, "b": target}),
        "partial": ({"a": DTensor.from_local(ones, mesh, [Partial()])}, {"a": target}),
        "meta": ({"a": ones}, {"a": target.to("meta")}),
        "nobody": ({"a": ones}, None),
    }
    errors = {}
    for name, (send, receive) in cases.items():
        arguments = [{"send": send}, {"receive": receive}, {}][rank]
        errors[name] = error_of(lambda arguments=arguments: WeightSync(**arguments))
    same = {"receive": {"a": Slice(target[:2], [4], [0])}} if rank else {"send": {"a": ones}}
    errors["same shard"] = error_of(lambda: WeightSync(**same))
    arguments = [{"send": {"a": ones}}, {"receive": {"a": target}}, {}][rank]
    errors["sizes"] = error_of(lambda: WeightSync(**arguments, bucket_size=100 + rank))
    errors["size"] = error_of(lambda: WeightSync(**arguments, bucket_size="lots"))

    sync = WeightSync(**arguments)
    if rank == 0:
        arguments["send"]["a"] = torch.ones(5)
    errors["changed"] = error_of(sync.run)
    assert not target.any()

    # A refusal breaks nothing, and checksums see a fault that the transport does not.
    if rank == 0:
        arguments["send"]["a"] = ones
    sync.run(verify=True)
    assert rank != 1 or target.all()
    run = executor.Executor.run
    executor.Executor.run = lambda *args: (run(*args), target.add_(1))
    errors["corrupt"] = error_of(lambda: sync.run(verify=rank == 2))
    return errors


REFUSALS = {
    "missing": "no rank sends b (on rank 1)",
    "unused": "no rank receives v_head (on rank 0)",
    "renamed": "if module.layer is layer, rename one",
    "shape": "of shape (4,), but rank 1 receives torch.float32 of shape (2,)",
    "dtype": "a: rank 0 sends torch.int64 of shape (4,), but rank 1 receives torch.float32",
    "gap": "rank 1 must receive [3:4], but no rank sends it",
    "tie": "a and b are one tensor on rank 1",
    "partial": "a: its placement Partial(sum) does not say",
    "meta": "a: it has no memory",
    "nobody": "no rank of the group passed any tensors as receive=",
    "same shard": "a: ranks 1, 2 receive the same shard, and no rank receives 50% of the weight",
    "sizes": "bucket_size is 100 on rank 0, but 101 on rank 1",
    "size": "bucket_size is 'lots', which is not a size",
    "changed": "a in send= has come, gone, or changed",
    "corrupt": "a on rank 1 differs from what rank 0 sends",
}


def test_faults_raise_on_every_rank_before_a_byte_moves():
    for errors in fork(3, refusals):
        assert errors.keys() == REFUSALS.keys()
        for name, error in errors.items():
            kinds = "Runtime" if name in ("changed", "corrupt") else ("Value", "InputError")
            assert error.startswith(kinds), error
            assert REFUSALS[name] in error


def chain_of_replicas(rank, **options):
    weights = {"a": torch.full([4000], float(rank))}
    return WeightSync(**{"receive" if rank else "send": weights}, bucket_size=1000, **options)


def subgroup(rank):
    pair = dist.new_group([1, 2])
    if rank == 0:
        return error_of(lambda: WeightSync(process_group=pair))
    weights = {"a": torch.full([2], float(rank))}
    WeightSync(**{"send" if rank == 2 else "receive": weights}, process_group=pair).run()
    return weights["a"].tolist()


def test_only_the_ranks_of_the_group_take_part():
    outsider, *members = fork(3, subgroup)
    assert "not in process_group" in outsider
    assert members == [[2, 2], [2, 2]]


def with_no_gpus_in_an_nccl_group(rank):
    """Ranks that NCCL would refuse connect anew, so the group is free for other work."""
    dist.get_backend_config = lambda _: "cuda:nccl"
    weights = {"a": torch.full([4000], float(rank + 1))}
    WeightSync(**{"receive" if rank else "send": weights}).run(verify=True)
    late = error_of(lambda: WeightSync(timeout=1)) if rank < 2 else None
    dist.barrier()
    return weights["a"].mean().item(), late


def test_ranks_meet_with_a_deadline_before_they_choose_a_backend():
    (*early, _) = results = fork(3, with_no_gpus_in_an_nccl_group)
    assert [mean for mean, _ in results] == [1, 1, 1]
    assert all(late.startswith("ConnectionError: waited 1 s for rank 2") for _, late in early)


def changed_through_to_local(rank):
    warnings.simplefilter("error")
    sent = distribute_tensor(torch.ones(4), DeviceMesh("cpu", [0]), [Shard(0)])
    sync = WeightSync(send={"a": sent}, receive={"a": (target := torch.zeros(4))})
    for _ in range(3):
        with torch.no_grad():
            sent.to_local().add_(1)
        sync.run()
    return target.tolist()


def test_a_dtensor_that_changes_through_its_local_tensor_gets_no_warning():
    assert fork(1, changed_through_to_local) == [[4] * 4]


def host_the_store_on_rank_0(rank):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = [store.port]
    dist.broadcast_object_list(port)
    dist.barrier()
    dist.destroy_process_group()
    store = dist.TCPStore("127.0.0.1", port[0]) if rank else store
    dist.init_process_group("gloo", store=store, rank=rank, world_size=5)


def with_a_fault(rank, culprit, fault):
    diagnosis.CHECK_IN_SECONDS = 3
    pretend_machines(rank, 3)
    if fault == "dies with the store":
        host_the_store_on_rank_0(rank)
    sync, exchange, steps = chain_of_replicas(rank), group.GroupTransport.exchange, iter(range(100))
    sync.run()

    def faulty(*args):
        if next(steps) == 8:
            if fault == "raises":
                raise MemoryError("no room")
            os.kill(os.getpid(), signal.SIGKILL)
        exchange(*args)

    if fault == "is late":
        transport = sync._sync._transport
        transport._timeout = transport._local._timeout = 1  # only now, since starting takes longer
        if rank == culprit:
            return None
    elif rank == culprit:
        group.GroupTransport.exchange = faulty
    return error_of(sync.run), error_of(sync.run), error_of(lambda: chain_of_replicas(rank))


@pytest.mark.parametrize(
    ("culprit", "fault", "verdict"),
    [
        (2, "dies", "no answer from rank 2:"),
        (0, "dies", "no answer from rank 0:"),
        (0, "dies with the store", "the group's store does not answer, so its host, which is"),
        (3, "is late", "no answer from rank 3:"),
        (1, "raises", "rank 1 failed with MemoryError: no room"),
    ],
)
def test_every_survivor_names_the_rank_that_failed(culprit, fault, verdict):
    results = fork(5, with_a_fault, culprit, fault)
    assert (results.pop(culprit) == DIED) == fault.startswith("dies")
    for first, *later in results:
        assert first.startswith(f"ConnectionError: {verdict}")
        for error in later:  # from the same WeightSync, and from a new one on the same group
            assert f"an earlier failure closed the process group: {verdict}" in error


def interrupted(rank):
    """Ctrl-C reaches one rank in the middle of a run, and then all of them."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    weights = {"a": torch.zeros(4000)}
    sync = WeightSync(**{"receive" if rank else "send": lambda: weights}, bucket_size=1000)
    exchange, outcomes = executor.Executor._exchange, []
    for value, victims in enumerate([[1], [0, 1, 2], []], 1):
        calls = iter(range(100))

        def interrupting(*args, calls=calls, victims=victims):
            if next(calls) == 3 and rank in victims:
                signal.raise_signal(signal.SIGINT)
            exchange(*args)

        executor.Executor._exchange = interrupting
        weights["a"].fill_(0 if rank else value)
        try:
            outcomes.append(sync.run())
        except KeyboardInterrupt:
            outcomes.append("interrupted")
        assert weights["a"].eq(value).all()
        dist.barrier()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return outcomes


def test_ctrl_c_waits_for_the_end_of_a_run_and_leaves_the_group_whole():
    once, twice = [None, "interrupted", None], ["interrupted", "interrupted", None]
    assert fork(3, interrupted) == [once, twice, once]


def batches(rank):
    """Record every call, as (peer, is a send, bytes) for each operation of each batch."""
    calls, real = [], group.GroupTransport._start

    def record(self, sends, receives):
        operations = [(p, False, t) for p, t in receives] + [(p, True, t) for p, t in sends]
        assert all(tensor.is_contiguous() for _, _, tensor in operations)
        calls.append([(peer, is_send, tensor.nbytes) for peer, is_send, tensor in operations])
        return real(self, sends, receives)

    group.GroupTransport._start = record
    random_slices(rank, range(4), ranks_on_each=[1])
    chain_of_replicas(rank).run()
    return calls


def test_the_calls_finish_under_nccls_rules():
    """Gloo may buffer a send. In NCCL a batch blocks its rank until each peer's matches it."""
    queues = fork(4, batches)
    assert [len(calls[0]) for calls in queues] == [3, 1, 1, 1], "all ranks are in the first batch"
    while any(queues):
        matched = False
        for rank, calls in enumerate(queues):
            for peer, is_send, size in list(calls[0]) if calls else []:
                theirs = queues[peer][0] if queues[peer] else []
                if is_send and (
                    first := next((op for op in theirs if op[:2] == (rank, False)), None)
                ):
                    assert first[2] == size
                    theirs.remove(first)
                    calls[0].remove((peer, is_send, size))
                    matched = True
        assert matched, "deadlock"
        for calls in queues:
            if calls and not calls[0]:
                calls.pop(0)
