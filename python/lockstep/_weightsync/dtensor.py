"""Works out which boxes of a DTensor this rank holds."""

import itertools

from torch.distributed.tensor import DTensor, Replicate, Shard

from lockstep._upstream.torch.distributed import StridedShard
from lockstep._weightsync.slices import Slice

Runs = list[range]
"""The ranges of one dimension that a rank holds, in the order in which the rank stores them."""


def slices_of(tensor: DTensor) -> list[Slice]:
    """Return views of the local tensor. There are none on a rank outside the tensor's mesh."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []
    held = [[range(n)] for n in tensor.shape]
    for placement, index, count in zip(tensor.placements, coordinate, mesh.shape, strict=True):
        if isinstance(placement, StridedShard):
            # This is FSDP2 over tensor parallelism. A later placement splits the dimension into
            # blocks, and this placement takes one chunk of each block.
            runs, blocks = held[placement.dim], int(placement.split_factor)
            held[placement.dim] = [
                run
                for block in range(blocks)
                for run in _chunk(_chunk(runs, blocks, block), count, index)
            ]
        elif type(placement) is Shard:
            held[placement.dim] = _chunk(held[placement.dim], count, index)
        elif not isinstance(placement, Replicate):
            raise ValueError(
                f"its placement {placement!r} does not say which elements a rank has\n"
                "hint: redistribute it to Shard or Replicate"
            )

    local, size = tensor.to_local(), tuple(sum(map(len, runs)) for runs in held)
    if 0 in size and local.numel() == 0:
        return []
    if local.shape != size:
        raise ValueError(
            f"its local shape is {tuple(local.shape)}, but {tensor.placements} of "
            f"{tuple(tensor.shape)} gives this rank {size}\n"
            "hint: pass shape and stride to DTensor.from_local if the shards are uneven"
        )
    slices = []
    for box in itertools.product(*map(_local_and_global_places, held)):
        view = local[tuple(place for place, _ in box)]
        slices.append(Slice(view, tensor.shape, [start for _, start in box]))
    return slices


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """Return one of the chunks that torch.chunk would make. The last may be short or empty."""
    full = -(-sum(map(len, runs)) // count)
    low, part = full * index, []
    for run in runs:
        if kept := run[max(low, 0) : max(low + full, 0)]:
            part.append(kept)
        low -= len(run)
    return part


def _local_and_global_places(runs: Runs) -> list[tuple[slice, int]]:
    """Return each run's slice of the local tensor, and its start in the whole tensor."""
    ends = itertools.accumulate(map(len, runs))
    return [(slice(end - len(run), end), run.start) for run, end in zip(runs, ends, strict=True)]
