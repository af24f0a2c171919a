"""The ranks' side of the ``on_ranks`` fixture."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def run(scenarios):
    """Call ``scenarios`` with the results directory and any further arguments; save its result."""
    directory, *args = map(Path, sys.argv[1:])
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    torch.save(scenarios(directory, *args), directory / f"{dist.get_rank()}.pt")
    dist.barrier()
    if dist.is_initialized():
        dist.destroy_process_group()


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"
