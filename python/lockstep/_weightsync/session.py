"""One plan among the ranks of a transport, and its runs. Every rank makes the same calls."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lockstep._planner import bytes_in
from lockstep._weightsync import checksums
from lockstep._weightsync.executor import DeltaExecutor, Executor
from lockstep._weightsync.layout import CASTABLE, DTYPES, Layout
from lockstep._weightsync.link import decide
from lockstep._weightsync.loader import Loader, Use
from lockstep._weightsync.matching import Match, match, offer, refuse_cropped
from lockstep._weightsync.pieces import Pieces, Weight
from lockstep._weightsync.program import Program, Wave, make_programs
from lockstep._weightsync.transport import Transport
from lockstep._weightsync.values import check_values

NOTHING = Pieces({})


class Options(NamedTuple):
    bucket_size: int | str
    deltas: bool | None


class Session:
    """Making one refuses whatever does not match, and changes no weights.

    A loader shows where weights go only while its model cannot compute. So if there is one, the
    plan is made in the first run.

    Attributes:
        summary: The plan's figures.
        bytes_sent: By all ranks in the last run.
    """

    def __init__(
        self, transport: Transport, sent: Layout, receiver: Layout | Loader, options: Options
    ) -> None:
        self._transport, self._receiver, self._options = transport, receiver, options
        self._loader = receiver if isinstance(receiver, Loader) else None
        self._sends: list[Layout] = []  # of all ranks, on the first until it has planned
        self._executor: Executor | None = None
        self.summary: dict[str, int] = {}
        self.bytes_sent = 0

        own = sent.to_json(), self._loader is not None, options
        offered, waits = decide(transport, lambda: own, self._offer)
        self._offered = Layout.from_json(offered) if offered else Layout()
        narrowest = decide(transport, self._rehearse, self._narrowest)
        self._narrowest_dtypes = {name: DTYPES[dtype] for name, dtype in narrowest.items()}
        if not waits:
            self._plan(self._taken)

    def _offer(self, reports: list[Any]) -> list[Any]:
        sends, loaders, options = zip(*reports, strict=True)
        for rank, theirs in enumerate(options):
            for name, first, value in zip(Options._fields, options[0], theirs, strict=True):
                if value != first:
                    raise ValueError(f"{name} is {first!r} on rank 0, but {value!r} on rank {rank}")
        self._bucket_size = bytes_in("bucket_size", self._options.bucket_size)
        self._sends = [*map(Layout.from_json, sends)]
        offered = offer(self._sends).to_json() if any(loaders) else None
        return [(offered if loader else None, any(loaders)) for loader in loaders]

    def _rehearse(self) -> Any:
        if isinstance(self._receiver, Layout):
            self._taken = self._receiver
            return self._taken.to_json(), {}
        entries, uses = {}, _rehearsed(self._receiver, self._offered)
        for name, (dtype, _) in uses.items():
            entry = self._offered.entries[name].whole()
            casts = {dtype, entry.dtype} <= CASTABLE
            entries[name] = entry._replace(dtype=dtype) if casts else entry
        self._taken = Layout(entries, streamed=[])
        return self._taken.to_json(), {name: use.elements for name, use in uses.items()}

    def _narrowest(self, reports: list[Any]) -> list[dict[str, str]]:
        """Return for each rank the dtype of least range that each of its weights is received in."""
        receives, elements = zip(*reports, strict=True)
        matches = self._match(receives)
        refuse_cropped(matches, sum(map(Counter, elements), Counter()))
        dtypes = {m.name: m.received.dtype for m in sorted(matches, key=_range, reverse=True)}
        return [{n: str(dtypes[n]) for n in sent.entries if n in dtypes} for sent in self._sends]

    def _match(self, receives: Sequence[Any]) -> list[Match]:
        return match(self._sends, [*map(Layout.from_json, receives)])

    def _plan(self, received: Layout) -> None:
        transport = self._transport

        def plan(reports: list[Any]) -> list[Any]:
            receives, addresses = zip(*reports, strict=True)
            shares = make_programs(self._match(receives), transport.size, self._bucket_size)
            for rank, share in enumerate(shares):
                # Each rank also exchanges with the first, to decide things.
                peers = {*share["peers"], 0} if rank else range(1, transport.size)
                share["peers"] = [(peer, addresses[peer]) for peer in peers]
            self._sends = []
            return shares

        def allocate() -> None:
            self._program = Program.from_json(share)
            # Comparing on the host is slower than any network that joins GPUs directly.
            if self._options.deltas is False or transport.device.type != "cpu":
                self._executor = Executor(self._program, transport)
            else:
                self._executor = DeltaExecutor(self._program, transport, bool(self._options.deltas))

        share = decide(transport, lambda: (received.to_json(), transport.listen()), plan)
        with transport.guard():
            transport.connect(dict(share["peers"]))
        decide(transport, allocate)
        self.summary = self._program.summary

    def check(self, source: Pieces) -> None:
        """Raise, on this rank alone, if its weights must not be sent."""
        check_values(source, self._narrowest_dtypes)

    # Inference mode can write both parameters and the tensors that engines make in that mode.
    @torch.inference_mode()
    def run(self, source: Pieces, target: Pieces, verify: bool) -> None:
        """Move the weights. A loader is begun here, and is left for the caller to finish."""
        transport, sums = self._transport, []
        if self._loader:
            with transport.guard():
                target = Pieces({n: Weight.of(views) for n, views in self._loader.begin().items()})
        if self._executor is None:
            self._plan(self._placed(target) if self._loader else self._taken)
        assert self._executor
        before = self._executor.sent
        with transport.guard():
            for index, wave in enumerate(self._program.waves):
                whole = self._room_for(wave) if index else {}
                landing = Pieces({n: Weight.of(t) for n, t in whole.items()}) if index else target
                self._executor.run(wave, source, landing)
                sums += checksums.take(self._program, wave, source, landing) if verify else []
                if self._loader and whole:
                    self._loader.load(whole)
                del whole, landing  # before the next wave's are made

        def conclude(reports: list[Any]) -> list[int]:
            checksums.compare([listed for listed, _ in reports])
            return [sum(sent for _, sent in reports)] * len(reports)

        own = sums, self._executor.sent - before
        self.bytes_sent = decide(transport, lambda: own, conclude)

    def _placed(self, target: Pieces) -> Layout:
        """Return a loader's layout. What is streamed is not cast, since it may be computed with."""
        placed = target.layout().entries
        offered = self._offered.entries
        streamed = {n: offered[n].whole() for n in self._taken.entries if n not in placed}
        return Layout(placed | streamed, streamed=list(streamed))

    def _room_for(self, wave: Wave) -> Mapping[str, torch.Tensor]:
        names = {part.name for bucket in wave.written for part in self._program.buckets[bucket]}
        entries = {n: e for n, e in self._offered.entries.items() if n in names}
        device = self._transport.device
        return {n: torch.empty(e.shape, dtype=e.dtype, device=device) for n, e in entries.items()}


def _rehearsed(loader: Loader, offered: Layout) -> dict[str, Use]:
    """Offer tied weights once, as a checkpoint does, or else under each of their names.

    The second offer is for a loader whose model keeps those weights apart.
    """
    aliases = {name for names in offered.ties for name in names[1:]}
    try:
        return loader.rehearse({n: e for n, e in offered.entries.items() if n not in aliases})
    except ValueError:
        if aliases:
            with contextlib.suppress(ValueError):
                return loader.rehearse(offered.entries)
        raise


def _range(match: Match) -> float:
    dtype = match.received.dtype
    return torch.finfo(dtype).max if dtype in CASTABLE else 0
