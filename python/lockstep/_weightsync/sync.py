"""The public class."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple, SupportsFloat

import torch
import torch.distributed as dist

from lockstep._ranks import world
from lockstep._weightsync import checksums
from lockstep._weightsync.executor import Executor
from lockstep._weightsync.link import Link
from lockstep._weightsync.matching import match
from lockstep._weightsync.pieces import Layout, Pieces, Source
from lockstep._weightsync.program import Program, make_programs
from lockstep._weightsync.staleness import StaleCheck


class _Request(NamedTuple):
    send: Layout
    receive: Layout
    bucket_size: int | str


class WeightSync:
    """Copies weights from the ranks that train into the ranks that generate, in place.

    Every rank of the group constructs one at the same point, and later calls ``run`` at the same
    points. A rank may send, receive, do both or do neither::

        sync = WeightSync(send=trainer.state_dict())     # on trainer ranks
        sync = WeightSync(receive=engine.state_dict())   # on inference ranks
        sync.run()                                       # after each optimizer step

    Weights are matched by name. A DTensor is sharded as its placements say, a plain tensor is
    whole, and ``lockstep.layouts`` describes the rest. Floats travel in the receiver's dtype.

    Args:
        send: This rank's weights: a state dict, a module, or a function that returns a state
            dict. The last two are read anew on every run, so use one of them if the model is
            ever moved or offloaded, or if its state dict is a copy.
        receive: The weights to overwrite, in the same forms.
        ignore: Names to leave out of this rank's weights, with ``*`` for any text.
        process_group: The group of all senders and receivers; by default, the world.
        bucket_size: The most bytes in one transfer, as a number or such as ``"64MiB"``. A rank
            keeps at most twice this as staging memory.
        timeout: The longest wait, in seconds, for one transfer or for the other ranks to arrive.
        verify: Whether to compare checksums of the senders' and receivers' weights after each
            run. It is enough for one rank to ask.

    Attributes:
        summary: The plan's figures, as ``lockstep reshard --json`` prints them.

    Raises:
        ValueError: On every rank, if a weight has no sender or no receiver, or if shapes or
            dtypes do not match.
    """

    def __init__(
        self,
        *,
        send: Source | None = None,
        receive: Source | None = None,
        ignore: Sequence[str] = (),
        process_group: "dist.ProcessGroup | None" = None,
        bucket_size: int | str = "64MiB",
        timeout: float | timedelta = 600,
        verify: bool = False,
    ) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not isinstance(seconds, SupportsFloat) or not 0 < seconds < math.inf:
            raise ValueError(f"timeout is {timeout!r}, but must be a positive number of seconds")
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise ValueError("this process is not in process_group")
        self._sources = {"send": send, "receive": receive}
        self._ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        self._verify = verify
        self._link = link = Link(world() if process_group is None else process_group, seconds)

        def request() -> _Request:
            self._stale_checks = [StaleCheck(*argument) for argument in self._sources.items()]
            self._layouts = [pieces.layout for pieces in self._read()]
            return _Request(self._layouts[0], self._layouts[1], bucket_size)

        def allocate() -> None:
            self._executor = Executor(self._program, link)

        link.introduce()
        self._program = link.decide(request, _plan)
        link.decide(allocate, lambda reports: reports)
        self.summary: dict[str, int] = self._program.summary

    def run(self, *, verify: bool = False) -> None:
        """Send the current weights, and return when every receiver has them.

        Args:
            verify: Whether to compare checksums after this run, even if not after every run.

        Raises:
            ConnectionError: If a rank has died or is late, naming it. The receivers may then
                have a mix of old and new weights, and the process group is closed.
            RuntimeError: On every rank, if a state dict has gone stale or changed its layout,
                in which case nothing was written, or if the checksums differ.
        """
        link = self._link
        pieces: list[Pieces] = []

        def prepare() -> bool | None:
            for stale in self._stale_checks:
                stale.check()
            pieces.extend(self._read())
            for argument, planned, now in zip(self._sources, self._layouts, pieces, strict=True):
                _require_same(argument, planned, now.layout)
            return verify or self._verify or None

        def conclude(reports: list[checksums.Checksums]) -> list[None]:
            checksums.compare(reports)
            return [None] * link.size

        verifying = link.decide(prepare, lambda asked: [any(asked) or None] * link.size)
        # Inference mode can write both parameters and the tensors that engines make in that mode.
        with torch.inference_mode():
            with link.guard():
                self._executor.run(*pieces)
            if verifying:
                link.decide(lambda: checksums.take(self._program, *pieces), conclude)
            else:
                link.decide(lambda: None, lambda reports: reports)

    def _read(self) -> list[Pieces]:
        """Read both state dicts. The views are not kept, so a model can free its memory."""
        with torch.no_grad():
            sent, received = (Pieces(source, self._ignore) for source in self._sources.values())
        received.require_writable()
        return [sent, received]


def _plan(requests: list[_Request]) -> list[Program]:
    sends, receives, sizes = zip(*requests, strict=True)
    for rank, size in enumerate(sizes):
        if size != sizes[0]:
            raise ValueError(f"bucket_size is {sizes[0]!r} on rank 0, but {size!r} on rank {rank}")
    return make_programs(match(sends, receives), len(requests), sizes[0])


def _require_same(argument: str, planned: Layout, now: Layout) -> None:
    if now != planned:
        names = [*planned.entries, *now.entries]
        changed = (name for name in names if planned.entries.get(name) != now.entries.get(name))
        raise RuntimeError(
            f"{next(changed, 'the tying of weights')} in {argument}= has come, gone, or changed "
            "its shape, dtype or sharding since the plan was made\n"
            "hint: make a new WeightSync on every rank"
        )
