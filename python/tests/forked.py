"""Runs a function on real ranks over gloo, many times as cheaply as torchrun can.

The ranks are forked from a server that has imported torch and transformers once. Nothing
ends the others when one dies, so a test can see what they make of it.
"""

import gc
import multiprocessing
import os
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

PRELOAD = [
    "datasets.iterable_dataset",
    "hypothesis.strategies",
    "peft",
    "pytest",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
]
DIED = "died"


def fork(ranks, function, *args):
    """Return each rank's result of ``function(rank, *args)``, or DIED if it exited without one."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    processes, pipes = [], []
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            call = (theirs, store.port, rank, ranks, function, args)
            processes.append(context.Process(target=_rank, args=call))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        deadline = time.monotonic() + 200
        outcomes = [_outcome(pipe, deadline) for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()
    failures = [f"rank {rank}: {text}" for rank, (ok, text) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [result for _, result in outcomes]


def join_as_launched(rank, ranks):
    """Set what a launcher would, for frameworks that find their ranks in the environment."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", TORCHELASTIC_RUN_ID="0")
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks), OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def save_result(rank, scenarios, directory):
    join_as_launched(rank, dist.get_world_size())
    torch.save(scenarios(directory), directory / f"{rank}.pt")


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def _outcome(pipe, deadline):
    try:
        return pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else (False, "hangs")
    except EOFError:
        return True, DIED


def _rank(pipe, port, rank, ranks, function, args):
    gc.freeze()
    torch.set_num_threads(1)
    store, timeout = dist.TCPStore("127.0.0.1", port), timedelta(seconds=120)
    try:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
        pipe.send((True, function(rank, *args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
        raise
    pipe.recv()  # The rank stays, so that its peers learn nothing from its exit.
