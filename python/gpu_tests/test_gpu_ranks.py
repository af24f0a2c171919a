"""A rank on each GPU over NCCL, started by ``lockstep run``. As a script, this is the rank."""

import os
import subprocess
import sys
import unittest

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import kinds
import lockstep
from device import DEVICE, ON_GPU
from lockstep._planner.binary import find_binary


class Ranks(unittest.TestCase):
    def test_a_step_under_ddp_and_fsdp(self):
        ranks = torch.cuda.device_count() if ON_GPU else 2
        launch(ranks)

    def test_weights_move_between_ranks_on_their_own_gpus_or_on_one(self):
        for ranks in {max(torch.cuda.device_count(), 2), torch.cuda.device_count() + 2}:
            launch(ranks, "sync")


def launch(ranks, *args):
    command = [find_binary(), "run", f"--nproc-per-node={ranks}", __file__, *args]
    env = os.environ | {"PYTHON_EXEC": sys.executable}
    subprocess.run(command, env=env, timeout=200, check=True)


def sync_weights():
    """With more ranks than GPUs, the group's own NCCL could not be used."""
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    torch.manual_seed(0)
    truth, sends = torch.randn(3000, 2000).to(DEVICE), dist.get_rank() == 0
    own = truth if sends else torch.zeros_like(truth, dtype=torch.bfloat16)
    sync = lockstep.WeightSync(**{"send" if sends else "receive": {"w": own}}, bucket_size="4MiB")
    for step in range(3):
        truth.view(-1)[step::100] += 1
        sync.run(verify=step == 2)
        assert torch.equal(own.bfloat16(), truth.bfloat16())
    dist.destroy_process_group()


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh(DEVICE.type, (dist.get_world_size(),)))


def main():
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    for kind in "llama", "router loss", "classifier":
        for wrap in DistributedDataParallel, sharded:
            case, want = kinds.make(kind), kinds.expected(kind)
            model = wrap(case.model.to(DEVICE))
            given = {"model": model, "device": DEVICE}
            loader = lockstep.PackedLoader(case.rows, 128, gradient_accumulation_steps=5, **given)
            for step in next(loader.steps()), lockstep.pack_step(case.rows, 128, **given):
                for batch in step:
                    (model(**batch).loss * loader.num_replicas).backward()
                kinds.assert_same_gradient(kinds.gradient(model).cpu(), want)

    case = kinds.make("llama")
    case.rows = kinds.texts([64 * dist.get_world_size() - 9, 9])
    kinds.backward_alone(case)
    want, model = kinds.gradient(case.model), sharded(case.model.to(DEVICE))
    for batch in lockstep.pack_step(
        case.rows, 64, model=model, device=DEVICE, context_parallel=True
    ):
        (model(**batch).loss * dist.get_world_size()).backward()
    kinds.assert_same_gradient(kinds.gradient(model).cpu(), want)
    dist.destroy_process_group()


if __name__ == "__main__":
    sync_weights() if "sync" in sys.argv else main()
