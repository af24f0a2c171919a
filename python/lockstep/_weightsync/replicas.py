"""Divides replicated weights among the ranks that hold them, before there is a plan.

A run with ``block=False`` copies its weights before the plan is known, because the plan changes
whenever a server is added or lost. Without this division, every rank under DDP would copy the whole
model.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from lockstep._weightsync.layout import Box, Layout
from lockstep._weightsync.matching import find_holders

CHUNK_ELEMENTS = 1 << 22
"""A replicated box is split into chunks of about this size, to even out the senders' shares."""


def divide(sends: Sequence[Layout]) -> list[Layout]:
    """Return each rank's layout with only the boxes that this rank is to send."""
    tied_to = {name: names[0] for layout in sends for names in layout.ties for name in names}
    loads = [0] * len(sends)
    senders: dict[tuple[str, Box, tuple[int, ...]], int] = {}
    shares: list[dict[str, list[Box]]] = [{name: [] for name in s.entries} for s in sends]
    for name, holders in find_holders(sends).items():
        for box, ranks in holders.shards.items():
            for chunk in _chunks(box, len(ranks)):
                # Tied weights get the same sender, which then copies them once.
                if (key := (tied_to.get(name, name), chunk, tuple(ranks))) not in senders:
                    senders[key] = min(ranks, key=loads.__getitem__)
                    loads[senders[key]] += math.prod(chunk.size)
                shares[senders[key]][name].append(chunk)
    return [
        Layout({n: e._replace(boxes=tuple(share[n])) for n, e in sent.entries.items()}, sent.ties)
        for sent, share in zip(sends, shares, strict=True)
    ]


def _chunks(box: Box, most: int) -> Iterator[Box]:
    """Split a box along its first dimension into at most ``most`` chunks."""
    if not box.size:
        yield box
        return
    count = min(most, box.size[0], -(-math.prod(box.size) // CHUNK_ELEMENTS))
    for low, high in itertools.pairwise(box.size[0] * n // count for n in range(count + 1)):
        yield Box((box.start[0] + low, *box.start[1:]), (high - low, *box.size[1:]))
