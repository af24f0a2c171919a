"""Pairs what the ranks send with what they receive, and refuses any weight without a partner."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from lockstep._weightsync.layout import CASTABLE, Box, Entry, Index, Layout
from lockstep._weightsync.transport import name_ranks


@dataclass
class Holders:
    """Which ranks hold which boxes of one weight. Errors name ``first_rank``."""

    shape: Index
    dtype: torch.dtype
    first_rank: int
    shards: dict[Box, list[int]] = field(default_factory=dict)

    def add(self, rank: int, entry: Entry) -> None:
        for box in entry.boxes:
            self.shards.setdefault(box, []).append(rank)


@dataclass
class Match:
    """A weight with its senders and receivers. It travels in the receivers' dtype.

    A weight has several matches if its receivers differ in dtype, or in whether it is streamed.
    """

    name: str
    sent: Holders
    received: Holders
    streamed: bool


def offered_weights(sends: Sequence[Layout]) -> Layout:
    """Return all weights that are sent. In each tie, the name that a checkpoint has comes first."""
    sent = find_holders(sends)
    order = {name: index for index, name in enumerate(sent)}
    ties = {tuple(sorted(names, key=order.__getitem__)) for s in sends for names in s.ties}
    entries = {name: Entry(holders.shape, holders.dtype) for name, holders in sent.items()}
    return Layout(entries, [*map(list, sorted(ties))])


def find_holders(sends: Sequence[Layout]) -> dict[str, Holders]:
    """Return the senders of each weight, or raise if they disagree on its shape or dtype."""
    sent: dict[str, Holders] = {}
    for rank, layout in enumerate(sends):
        for name, entry in layout.entries.items():
            holders = sent.setdefault(name, Holders(entry.shape, entry.dtype, rank))
            if (entry.shape, entry.dtype) != (holders.shape, holders.dtype):
                raise ValueError(_describe_mismatch(name, holders, "sends", rank, entry))
            holders.add(rank, entry)
    return sent


def match(sends: Sequence[Layout], receives: Sequence[Layout]) -> list[Match]:
    """Take each rank's layouts, and return the weights that must move, in the senders' order."""
    sent = find_holders(sends)
    for argument, layouts in (("send", sends), ("receive", receives)):
        if not any(layout.entries for layout in layouts):
            hint = (
                "this process is alone; call init_process_group first if there are other ranks"
                if len(layouts) == 1
                else "pass send= on trainer ranks and receive= on inference ranks, and check ignore"
            )
            raise ValueError(
                f"no rank of the group passed any tensors as {argument}=\nhint: {hint}"
            )

    sent_ties = {frozenset(names) for layout in sends for names in layout.ties}
    received: dict[tuple[str, torch.dtype, bool], Holders] = {}
    taken: set[str] = set()
    missing: dict[str, int] = {}
    for rank, layout in enumerate(receives):
        aliases = _aliases(rank, layout, sent, sent_ties)
        streamed = set(layout.streamed or ())
        for name, entry in layout.entries.items():
            if entry.boxes or math.prod(entry.shape) == 0:
                taken.add(name)
            if name in aliases or not entry.boxes:
                continue
            if name not in sent:
                missing.setdefault(name, rank)
                continue
            dtypes = {entry.dtype, sent[name].dtype}
            if entry.shape != sent[name].shape or (len(dtypes) > 1 and not dtypes <= CASTABLE):
                raise ValueError(_describe_mismatch(name, sent[name], "receives", rank, entry))
            holders = Holders(entry.shape, entry.dtype, rank)
            received.setdefault((name, entry.dtype, name in streamed), holders).add(rank, entry)

    taken.update(*(names for names in sent_ties if names & taken))
    unused = {name: holders.first_rank for name, holders in sent.items() if name not in taken}
    if missing or unused:
        raise ValueError(_describe_unmatched(missing, unused))
    if all(layout.streamed is None for layout in receives):  # A loader's shards cannot be mistyped.
        _refuse_repeated_shards(receives)
    matches = [
        Match(name, sent[name], held, is_streamed)
        for (name, _, is_streamed), held in received.items()
    ]
    order = {name: index for index, name in enumerate(sent)}
    return sorted(matches, key=lambda match: order[match.name])


def _refuse_repeated_shards(receives: Sequence[Layout]) -> None:
    """Raise if ranks take the same part of a weight while another part goes to no one."""
    received: dict[str, Holders] = {}
    for rank, layout in enumerate(receives):
        for name, entry in layout.entries.items():
            received.setdefault(name, Holders(entry.shape, entry.dtype, rank)).add(rank, entry)
    for name, holders in received.items():
        taken, total = sum(math.prod(box.size) for box in holders.shards), math.prod(holders.shape)
        ranks = max(map(set, holders.shards.values()), key=len, default=set())
        if taken < total and len(ranks) > 1:
            raise ValueError(
                f"{name}: {name_ranks(ranks)} receive the same shard, and no rank receives "
                f"{1 - taken / total:.0%} of the weight\n"
                "hint: give layouts.shard each rank's own number in its tensor-parallel group"
            )


def refuse_cropped(matches: Sequence[Match], loaded: Mapping[str, int]) -> None:
    """Raise if all loaders together load fewer elements of a weight than it has."""
    for name, shape in ((match.name, match.sent.shape) for match in matches):
        if loaded.get(name, math.inf) < math.prod(shape):
            raise ValueError(
                f"{name} has the shape {shape}, of which the receivers load only a part\n"
                "hint: give both sides the same config, and sync all of an engine's ranks together"
            )


def _aliases(
    rank: int, layout: Layout, sent: Collection[str], sent_ties: Collection[frozenset[str]]
) -> set[str]:
    """Return the names that need no transfer, because the receiver ties them to a sent weight."""
    aliases: set[str] = set()
    for names in layout.ties:
        offered = [name for name in names if name in sent] or names[:1]
        if len(offered) > 1 and not any(tie.issuperset(offered) for tie in sent_ties):
            raise ValueError(
                f"{' and '.join(offered)} are one tensor on rank {rank}, which receives them, "
                "but separate tensors on the senders\n"
                "hint: tie them on both sides or on neither, and tie their adapters too, as PEFT's "
                "ensure_weight_tying does; if they are known to be equal, as between pipeline "
                f"stages, pass ignore={offered[1:]} on the senders"
            )
        aliases.update(name for name in names if name != offered[0])
    return aliases


def _describe_mismatch(name: str, first: Holders, verb: str, rank: int, entry: Entry) -> str:
    hint = (
        "a plain tensor counts as the whole weight; describe a slice with lockstep.layouts"
        if entry.shape != first.shape
        else "senders must agree, and only float64, float32, bfloat16 and float16 are cast"
    )
    return (
        f"{name}: rank {first.first_rank} sends {first.dtype} of shape {first.shape}, "
        f"but rank {rank} {verb} {entry.dtype} of shape {entry.shape}\nhint: {hint}"
    )


def _describe_unmatched(missing: dict[str, int], unused: dict[str, int]) -> str:
    lines = []
    for names, fault in ((missing, "no rank sends"), (unused, "no rank receives")):
        if names:
            shown = ", ".join(f"{name} (on rank {names[name]})" for name in list(names)[:3])
            lines.append(f"{fault} {shown}" + (f" and {len(names) - 3} more" * (len(names) > 3)))
    # Suggest renaming only if the names differ by a prefix. A weight with any other name may have
    # its elements in another order.
    wanted = next(iter(missing), "")
    if similar := [n for n in unused if n.endswith(f".{wanted}") or wanted.endswith(f".{n}")]:
        lines.append(f"hint: if {similar[0]} is {wanted}, rename one in its state dict")
    else:
        lines.append("hint: if that is intended, name them in ignore, which takes patterns with *")
    return "\n".join(lines)
