"""Two real ranks over gloo. One launch runs every scenario, and the tests judge the results."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from forked import error_of
from lockstep import PackedLoader, PackedSampler, check_isolation
from lockstep._model.check.conditions import is_checking
from support import (
    backward_unpacked,
    gradients,
    make_lengths,
    make_model,
    make_rows,
    manual_code,
    rows_in,
)

LENGTHS = make_lengths(100)


def without_labels(rows):
    return [{**row, "labels": [-100] * len(row["labels"])} for row in rows]


DATA = {
    "masked prompts": make_rows(40),
    "batches without labels": without_labels(make_rows(12)[:11]) + make_rows(12)[11:],
    "filler": make_rows(3),
}
CASES = [(family, data) for family in ("llama", "gpt2") for data in DATA]


class Recorder:
    """Stands in for the optimizer: records each step's rows, and the gradient it would apply."""

    def __init__(self, model):
        self.model, self.rows, self.steps = model, [], []
        model.register_forward_pre_hook(self.see, with_kwargs=True)

    def see(self, model, args, batch):
        if not is_checking():
            self.rows += rows_in(batch)

    def step(self):
        self.steps.append((self.rows, gradients(self.model)))
        self.rows = []

    def zero_grad(self):
        self.model.zero_grad()


def run_loop(page, model, data, **given):
    """Execute the first training loop on a page of the documentation."""
    optimizer = Recorder(model)
    given.update(model=model, optimizer=optimizer, dataset=DATA[data], max_tokens=32, epochs=2)
    exec(manual_code(page, "loader.steps()"), {"device": "cpu", **given})
    return optimizer.steps


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def check_leaves_weights_sharded():
    model = sharded(make_model())
    before = list(map(id, model.parameters()))
    check_isolation(model)
    return list(map(id, model.parameters())) == before


def disagreements(rank):
    def sampler(lengths=LENGTHS, max_tokens=64, **options):
        return error_of(lambda: PackedSampler(lengths, max_tokens, **options))

    def loader(rows=DATA["masked prompts"], epoch=0, resume=False, **options):
        loader = PackedLoader(rows, 64, model=None, **options)
        loader.set_epoch(epoch)
        if resume:
            alone = PackedLoader(rows, 64, model=None, num_replicas=1, rank=0)
            next(iter(alone))
            loader.load_state_dict(alone.state_dict())
        return error_of(lambda: next(iter(loader)))

    return {
        "rows": sampler(LENGTHS[rank:]),
        "order": sampler(LENGTHS[::-1] if rank else LENGTHS),
        "budget": sampler(max_tokens=64 + rank),
        "seed": sampler(seed=rank),
        "groups": sampler(groups=[n // (1 + rank) for n in range(len(LENGTHS))]),
        "tokens": loader([[rank, 1, 2]] * 4),
        "epoch": loader(epoch=rank),
        "state": loader(resume=rank == 1),
        "explicit seed": loader(num_replicas=2, rank=rank, seed=rank),
        "same rank": loader(num_replicas=2, rank=0),
        "one fails": sampler([*LENGTHS, 5 + 1000 * rank]),
    }


def through_accelerate(directory):
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(even_batches=False)  # which would shard again in silence
    accelerator = Accelerator(cpu=True, dataloader_config=config)

    def prepare(max_tokens):
        loader = PackedLoader(
            DATA["masked prompts"], max_tokens, model=None, device=accelerator.device
        )
        return accelerator.prepare(loader)

    steps = run_loop("docs/frameworks.md", make_model(), "masked prompts", accelerator=accelerator)
    accelerator.free_memory()
    before = rows_in(next(iter(prepare(32))))
    accelerator.save_state(directory / "accelerate")
    accelerator.wait_for_everyone()
    accelerator.free_memory()
    loader = prepare(48)
    accelerator.load_state(directory / "accelerate")
    after = [row for batch in loader for row in rows_in(batch)]
    return {("llama", "accelerate"): steps, "saved by accelerate": before + after}


def scenarios(directory):
    warnings.simplefilter("ignore")
    rank = dist.get_rank()
    results = {
        (family, data): run_loop(
            "docs/pytorch.md", DistributedDataParallel(make_model(family)), data
        )
        for family, data in CASES
    }
    results["llama", "fsdp"] = run_loop("docs/pytorch.md", sharded(make_model()), "masked prompts")
    results["still sharded"] = check_leaves_weights_sharded()
    if rank == 1:
        results["alone"] = list(PackedSampler(LENGTHS, 64, 2, 1))
    results["default"] = list(PackedSampler(LENGTHS, 64))
    results["errors"] = disagreements(rank)
    results.update(through_accelerate(directory))
    results["no labels"] = [
        make_model()(**batch).loss.item()
        for batch in PackedLoader(without_labels(make_rows(4)), 64, model=None)
    ]
    return results


def on_a_mesh(_):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def epoch(**options):
        loader = PackedLoader(DATA["masked prompts"], 64, model=None, **options)
        return [(rows_in(batch), int(batch["num_items_in_batch"])) for batch in loader]

    return {
        "mesh": epoch(device_mesh=mesh["dp"]),
        "group": epoch(process_group=mesh.get_group("dp")),
        "explicit": epoch(num_replicas=2, rank=dist.get_rank() // 2),
        "whole mesh": error_of(lambda: epoch(device_mesh=mesh)),
    }


@pytest.fixture(scope="module")
def results(on_ranks):
    return on_ranks(2, scenarios)


@pytest.mark.parametrize(("family", "data"), [*CASES, ("llama", "fsdp"), ("llama", "accelerate")])
def test_the_documented_loop_gives_the_gradients_of_the_unpacked_step(results, family, data):
    model, dataset, seen = make_model(family), DATA.get(data, DATA["masked prompts"]), []
    for (rows, gradient), (more, same) in zip(*(r[family, data] for r in results), strict=True):
        step = sorted({*rows, *more})  # filler repeats a row, and must not count
        model.zero_grad()
        backward_unpacked(model, [dataset[row] for row in step])
        torch.testing.assert_close(gradient, gradients(model), rtol=1e-4, atol=1e-6)
        assert torch.equal(gradient, same)
        assert (len(rows + more) > len(step)) == (data == "filler")
        seen += step
    assert sorted(seen) == sorted(2 * list(range(len(dataset))))


def test_a_step_without_labels_has_no_loss(results):
    assert [r["no labels"] for r in results] == [[0.0], [0.0]]


def test_rank_and_size_come_from_torch_distributed(results):
    assert [r["default"] for r in results] == [
        list(PackedSampler(LENGTHS, 64, 2, r)) for r in (0, 1)
    ]


def test_one_rank_alone_can_build_an_explicit_sampler(results):
    assert results[1]["alone"] == results[1]["default"]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("rows", "on the number of rows: rank 0 has 100, and rank 1 has 99"),
        ("order", "on the checksum of lengths"),
        ("budget", "on max_tokens: rank 0 has 64, and rank 1 has 65"),
        ("seed", "on seed"),
        ("groups", "on the checksum of groups"),
        ("tokens", "on the checksum of tokens"),
        ("epoch", "on the epoch: rank 0 has 0, and rank 1 has 1"),
        ("state", "ranks disagree on the"),
        ("explicit seed", "on seed"),
        ("same rank", "given the same rank: [0, 0]"),
        ("one fails", "row 100: a sample of"),
    ],
)
def test_ranks_that_disagree_all_get_an_error(results, case, message):
    assert [message in r["errors"][case] for r in results] == [True, True], results[0]["errors"]


def test_accelerate_saves_and_loads_the_place(results):
    assert sorted(row for r in results for row in r["saved by accelerate"]) == list(range(40))


def test_the_isolation_check_leaves_a_sharded_model_sharded(results):
    assert [r["still sharded"] for r in results] == [True, True]


def test_tensor_parallel_peers_get_the_same_batches(on_ranks):
    results = on_ranks(4, on_a_mesh)
    epochs = [r["mesh"] for r in results]
    assert epochs[0] == epochs[1] != epochs[2] == epochs[3]
    assert sorted(row for rows, _ in epochs[0] + epochs[2] for row in rows) == list(range(40))
    for r in results:
        assert r["mesh"] == r["group"] == r["explicit"]
        assert "pass the data-parallel one alone" in r["whole mesh"]
