"""Weight sync among the ranks of one process group."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from lockstep._weightsync import adapter_settings, adapters, interrupts
from lockstep._weightsync.link import decide
from lockstep._weightsync.loader import Loader
from lockstep._weightsync.pieces import Pieces
from lockstep._weightsync.session import Options, Session
from lockstep._weightsync.transport.group import for_weights
from lockstep._weightsync.weights import Source, Weights


class RankSync:
    def __init__(
        self,
        send: Source | None,
        receive: Source | Loader | None,
        ignore: Sequence[str],
        group: "dist.ProcessGroup | None",
        options: Options,
        timeout: float,
    ) -> None:
        self._transport = for_weights(group, timeout)
        self._loader = receive if isinstance(receive, Loader) else None
        source = None if isinstance(receive, Loader) else receive
        self._sent = sent = Weights("send", send, ignore)
        self._received = received = Weights("receive", source, ignore)

        def wants() -> tuple[bool, bool]:
            names = received.describe().entries
            return any(map(adapters.NAMES.search, names)), self._loader is not None

        def describe() -> None:
            sent.describe()
            if received.renames:
                received.describe()

        # The receivers decide how the senders' weights are read.
        takes_adapters, sent.renames = self._any(wants)
        sent.merges, received.renames = not takes_adapters, sent.renames
        sent.reads_settings = received.reads_settings = takes_adapters
        self._agreed: list[adapter_settings.Settings] = [{}, {}]  # at the last comparison
        decide(self._transport, describe)
        self.session = Session(
            self._transport, sent.layout, self._loader or received.layout, options
        )

    def run(self, verify: bool) -> None:
        pieces: list[Pieces] = []

        def settings() -> list[adapter_settings.Settings]:
            return [self._sent.settings, self._received.settings]

        def prepare() -> tuple[bool, bool]:
            pieces.extend([self._sent.read(), self._received.read()])
            self.session.check(pieces[0])
            return verify, settings() != self._agreed

        with interrupts.postponed():
            verifying, settings_changed = self._any(prepare)
            if settings_changed:
                decide(self._transport, settings, adapter_settings.compare)
                self._agreed = settings()
            self.session.run(pieces[0], pieces[1], verifying)
            decide(self._transport, lambda: self._loader and self._loader.finish())

    def _any(self, report: Callable[[], Sequence[bool]]) -> list[bool]:
        """Return, for each of a function's answers, whether it is true on any rank."""

        def judge(reports: list[Any]) -> list[list[bool]]:
            return [[*map(any, zip(*reports, strict=True))]] * len(reports)

        return list(decide(self._transport, report, judge))
