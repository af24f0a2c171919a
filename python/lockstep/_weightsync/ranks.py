"""Weight sync among the ranks of one process group."""

from collections.abc import Callable, Sequence

import torch.distributed as dist

from lockstep import _interrupts as interrupts
from lockstep._upstream import peft
from lockstep._weightsync import adapter_settings
from lockstep._weightsync.adapter_settings import AdapterSettings
from lockstep._weightsync.coordinator import Coordinator
from lockstep._weightsync.loader import Loader
from lockstep._weightsync.reader import Source, WeightReader
from lockstep._weightsync.session import Options, Session
from lockstep._weightsync.transport.group import weight_transport
from lockstep._weightsync.views import LocalWeights


class RankSync:
    """What a WeightSync without ``to`` does. All ranks of the group make the same calls."""

    def __init__(
        self,
        sender: WeightReader,
        receive: Source | Loader | None,
        ignore: Sequence[str],
        group: "dist.ProcessGroup | None",
        options: Options,
        timeout: float,
    ) -> None:
        self._transport = weight_transport(group, timeout)
        self._ranks = Coordinator(self._transport)
        self._loader = receive if isinstance(receive, Loader) else None
        self._sender = sender
        self._receiver = receiver = WeightReader(
            "receive", None if isinstance(receive, Loader) else receive, ignore
        )
        self._compared_settings: list[AdapterSettings] = [{}, {}]

        def describe_receiver() -> tuple[bool, bool]:
            names = receiver.describe().entries
            return any(map(peft.is_peft_name, names)), self._loader is not None

        def describe_both() -> None:
            sender.describe()
            if receiver.use_checkpoint_names:  # The names may differ from those found at first.
                receiver.describe()

        # The receivers decide how the senders' weights are read.
        have_adapters, have_loader = self._on_any_rank(describe_receiver)
        sender.merge_adapters = not have_adapters
        sender.use_checkpoint_names = receiver.use_checkpoint_names = have_loader
        sender.read_adapter_settings = receiver.read_adapter_settings = have_adapters
        self._ranks.together(describe_both)
        self.session = Session(
            self._transport, sender.layout, self._loader or receiver.layout, options
        )

    def run(self, verify: bool) -> None:
        weights: list[LocalWeights] = []

        def settings() -> list[AdapterSettings]:
            return [self._sender.adapter_settings, self._receiver.adapter_settings]

        def read_and_check() -> tuple[bool, bool]:
            weights.extend([self._sender.read(), self._receiver.read()])
            self.session.check_values(weights[0])
            return verify, settings() != self._compared_settings

        with interrupts.postponed():
            all_verify, settings_changed = self._on_any_rank(read_and_check)
            if settings_changed:
                self._ranks.coordinate(settings, adapter_settings.compare)
                self._compared_settings = settings()
            source, target = weights
            self.session.run(source, target, all_verify)
            self._ranks.together(lambda: self._loader and self._loader.finish())

    def _on_any_rank(self, work: Callable[[], Sequence[bool]]) -> list[bool]:
        """Run a function that returns flags, and return for each flag whether any rank set it."""
        flags: list[bool] = self._ranks.coordinate(
            work, lambda reports: [[*map(any, zip(*reports, strict=True))]] * len(reports)
        )
        return flags
