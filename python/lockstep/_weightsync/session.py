"""Makes one plan among the ranks of a transport, and runs it. Every rank makes the same calls."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lockstep._planner import bytes_in
from lockstep._weightsync import checksums
from lockstep._weightsync.coordinator import Coordinator
from lockstep._weightsync.executor import DeltaExecutor, Executor
from lockstep._weightsync.layout import CASTABLE, DTYPES, Layout
from lockstep._weightsync.loader import Loader, WeightUse
from lockstep._weightsync.matching import Match, match, offered_weights, refuse_cropped
from lockstep._weightsync.program import Program, Wave, make_programs
from lockstep._weightsync.transport import Transport
from lockstep._weightsync.values import check_values
from lockstep._weightsync.views import LocalWeight, LocalWeights


class Options(NamedTuple):
    """The arguments of WeightSync that must be equal on all ranks."""

    bucket_size: int | str
    deltas: bool | None


class Session:
    """The constructor refuses weights that do not match, and changes no weights.

    A loader shows where weights go only during a reload, when its model cannot compute. So if any
    rank has a loader, the plan is made in the first run, and otherwise by the constructor.

    Args:
        transport: Connects all senders and receivers.
        sent: What this rank sends.
        receiver: What this rank receives, or the loader that decides that.
        options: The same on all ranks.
        rank_legend: Says which ranks belong to which server, for errors that name ranks.

    Attributes:
        summary: The plan's figures.
        bytes_sent: How many bytes all ranks sent in the last run.
    """

    def __init__(
        self,
        transport: Transport,
        sent: Layout,
        receiver: Layout | Loader,
        options: Options,
        rank_legend: str = "",
    ) -> None:
        self._transport, self._ranks = transport, Coordinator(transport)
        self._receiver, self._options, self._rank_legend = receiver, options, rank_legend
        self._loader = receiver if isinstance(receiver, Loader) else None
        self._sent_by_rank: list[
            Layout
        ] = []  # Only the first rank has these, until it has planned.
        self._executor: Executor | None = None
        self.summary: dict[str, int] = {}
        self.bytes_sent = 0

        report = sent.to_json(), self._loader is not None, options
        offered, has_loaders = self._ranks.coordinate(lambda: report, self._offer_to_loaders)
        self._offered = Layout.from_json(offered) if offered else Layout()
        narrowest = self._ranks.coordinate(self._describe_receiver, self._find_narrowest_dtypes)
        self._narrowest_dtypes = {name: DTYPES[dtype] for name, dtype in narrowest.items()}
        if not has_loaders:
            self._plan(self._received)

    def _offer_to_loaders(self, reports: list[Any]) -> list[Any]:
        """On the first rank, compare the options and tell each loader which weights are sent."""
        sent, has_loader, options = zip(*reports, strict=True)
        for rank, theirs in enumerate(options):
            for name, first, value in zip(Options._fields, options[0], theirs, strict=True):
                if value != first:
                    raise ValueError(f"{name} is {first!r} on rank 0, but {value!r} on rank {rank}")
        self._bucket_size = bytes_in("bucket_size", self._options.bucket_size)
        self._sent_by_rank = [*map(Layout.from_json, sent)]
        offered = offered_weights(self._sent_by_rank).to_json() if any(has_loader) else None
        return [(offered if each else None, any(has_loader)) for each in has_loader]

    def _describe_receiver(self) -> Any:
        """Return what this rank receives, and how many elements of each weight its loader uses."""
        if isinstance(self._receiver, Layout):
            self._received = self._receiver
            return self._received.to_json(), {}
        entries, uses = {}, _dry_run(self._receiver, self._offered)
        for name, use in uses.items():
            entry = self._offered.entries[name].whole()
            is_cast = {use.dtype, entry.dtype} <= CASTABLE
            entries[name] = entry._replace(dtype=use.dtype) if is_cast else entry
        self._received = Layout(entries, streamed=[])
        return self._received.to_json(), {name: use.elements for name, use in uses.items()}

    def _find_narrowest_dtypes(self, reports: list[Any]) -> list[dict[str, str]]:
        """On the first rank, match the weights and tell each sender what its values must fit in.

        For each weight, that is the dtype of least range among those of its receivers.
        """
        received, elements = zip(*reports, strict=True)
        matches = self._match(received)
        refuse_cropped(matches, sum(map(Counter, elements), Counter()))
        narrowest_last = sorted(matches, key=_largest_value, reverse=True)
        dtypes = {each.name: str(each.received.dtype) for each in narrowest_last}
        return [{n: dtypes[n] for n in sent.entries if n in dtypes} for sent in self._sent_by_rank]

    def _match(self, received_by_rank: Sequence[Any]) -> list[Match]:
        try:
            return match(self._sent_by_rank, [*map(Layout.from_json, received_by_rank)])
        except ValueError as error:
            if not self._rank_legend:
                raise
            raise ValueError(f"{error}\nwhere {self._rank_legend}") from None

    def _plan(self, received: Layout) -> None:
        """Get this rank's program from the first rank, connect to its peers, and make buffers."""
        transport = self._transport

        def make_plan(reports: list[Any]) -> list[Any]:
            received_by_rank, addresses = zip(*reports, strict=True)
            matches = self._match(received_by_rank)
            programs = make_programs(matches, transport.size, self._bucket_size)
            for rank, program in enumerate(programs):
                # The coordinator also needs a connection between the first rank and each other.
                peers = {*program["peers"], 0} if rank else range(1, transport.size)
                program["peers"] = [(peer, addresses[peer]) for peer in peers]
            self._sent_by_rank = []
            return programs

        def make_executor() -> None:
            self._program = Program.from_json(own)
            # Deltas are computed on the host, which is slower than any network that joins GPUs.
            if self._options.deltas is False or transport.device.type != "cpu":
                self._executor = Executor(self._program, transport)
            else:
                self._executor = DeltaExecutor(self._program, transport, bool(self._options.deltas))

        own = self._ranks.coordinate(lambda: (received.to_json(), transport.listen()), make_plan)
        with transport.guard():
            transport.connect(dict(own["peers"]))
        self._ranks.together(make_executor)
        self.summary = self._program.summary

    def check_values(self, source: LocalWeights) -> None:
        """Raise, on this rank alone, if its weights have NaN or would overflow a receiver."""
        check_values(source, self._narrowest_dtypes)

    # Inference mode may write both to parameters and to the tensors that engines make in that mode.
    @torch.inference_mode()
    def run(self, source: LocalWeights, target: LocalWeights, verify: bool) -> None:
        """Move the weights. This calls a loader's ``begin``, and the caller calls ``finish``."""
        transport, own_checksums = self._transport, []
        if self._loader:
            with transport.guard():
                target = _local_weights(self._loader.begin())
        if self._executor is None:
            self._plan(self._loader_layout(target) if self._loader else self._received)
        assert self._executor
        sent_before = self._executor.bytes_sent
        with transport.guard():
            for index, wave in enumerate(self._program.waves):
                streamed = self._allocate_streamed(wave) if index else {}
                destination = _local_weights(streamed) if index else target
                self._executor.run(wave, source, destination)
                if verify:
                    own_checksums += checksums.compute(self._program, wave, source, destination)
                if self._loader and streamed:
                    self._loader.load(streamed)
                del streamed, destination  # Free this wave's memory before the next allocates.

        def conclude(reports: list[Any]) -> list[int]:
            checksums_by_rank, sent_by_rank = zip(*reports, strict=True)
            checksums.compare(checksums_by_rank)
            return [sum(sent_by_rank)] * len(reports)

        report = own_checksums, self._executor.bytes_sent - sent_before
        self.bytes_sent = self._ranks.coordinate(lambda: report, conclude)

    def _loader_layout(self, in_place: LocalWeights) -> Layout:
        """Return what a loader receives: its views, and whole any other weight that it uses.

        A whole weight keeps the sender's dtype, because the loader may compute with it.
        """
        entries, offered = in_place.layout().entries, self._offered.entries
        streamed = {n: offered[n].whole() for n in self._received.entries if n not in entries}
        return Layout(entries | streamed, streamed=list(streamed))

    def _allocate_streamed(self, wave: Wave) -> Mapping[str, torch.Tensor]:
        """Return an empty tensor for each whole weight that this rank receives in a wave."""
        names = {part.name for bucket in wave.written for part in self._program.buckets[bucket]}
        entries = {n: e for n, e in self._offered.entries.items() if n in names}
        device = self._transport.device
        return {n: torch.empty(e.shape, dtype=e.dtype, device=device) for n, e in entries.items()}


def _local_weights(state: Mapping[str, Any]) -> LocalWeights:
    return LocalWeights({name: LocalWeight.of(value) for name, value in state.items()})


def _dry_run(loader: Loader, offered: Layout) -> dict[str, WeightUse]:
    """Offer a loader tied weights under one name, as a checkpoint has them, or else under all.

    The second offer suits a loader whose model does not tie those weights.
    """
    aliases = {name for names in offered.ties for name in names[1:]}
    try:
        return loader.dry_run({n: e for n, e in offered.entries.items() if n not in aliases})
    except ValueError:
        if aliases:
            with contextlib.suppress(ValueError):
                return loader.dry_run(offered.entries)
        raise


def _largest_value(match: Match) -> float:
    dtype = match.received.dtype
    return torch.finfo(dtype).max if dtype in CASTABLE else -math.inf
