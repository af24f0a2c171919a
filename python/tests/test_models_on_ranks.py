"""A step of each kind of model on two real ranks, under DDP, FSDP2 and PackedTrainer."""

import tempfile
from unittest import SkipTest

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import kinds
import lockstep
from forked import fork, join_as_launched
from kinds import BUDGET

ACCUMULATION = 3


def own_loop(model, rows):
    loader = lockstep.PackedLoader(
        rows, BUDGET, model=model, gradient_accumulation_steps=ACCUMULATION
    )
    (step,) = loader.steps()
    for batch in step:
        (model(**batch).loss * loader.num_replicas).backward()
    return kinds.gradient(model)


def ddp(case):
    return own_loop(DistributedDataParallel(case.model, find_unused_parameters=True), case.rows)


def fsdp(case):
    mesh = init_device_mesh("cpu", (2,))
    layers = [m for m in case.model.modules() if type(m).__name__.endswith("DecoderLayer")]
    for module in *layers, case.model:
        fully_shard(module, mesh=mesh)
    return own_loop(case.model, case.rows)


def trainer(case):
    from transformers import TrainingArguments

    before = torch.cat([p.detach().flatten() for p in case.model.parameters()])
    sgd = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as directory:
        args = TrainingArguments(
            directory,
            gradient_accumulation_steps=ACCUMULATION,
            ddp_find_unused_parameters=True,
            **sgd | quiet,
        )
        lockstep.PackedTrainer(case.model, args, train_dataset=case.rows, max_tokens=BUDGET).train()
    return before - torch.cat([p.detach().flatten() for p in case.model.parameters()])


def every_kind(rank, way):
    join_as_launched(rank, 2)
    results = {}
    for kind in kinds.KINDS:
        try:
            results[kind] = way(kinds.make(kind)).tolist()
        except SkipTest:
            continue
    return results


@pytest.fixture(scope="module", params=[ddp, fsdp, trainer])
def results(request):
    if request.param is fsdp and torch.__version__ < "2.8":
        pytest.skip("this FSDP2 needs a GPU")
    return fork(2, every_kind, request.param)


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_a_step_has_the_gradient_of_each_sample_alone(results, kind):
    want = kinds.expected(kind)
    for result in results:
        kinds.assert_same_gradient(torch.tensor(result[kind]), want)
