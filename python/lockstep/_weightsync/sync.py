"""The public class."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import SupportsFloat, SupportsIndex

import torch.distributed as dist

from lockstep._distributed import world
from lockstep._weightsync.loader import Loader
from lockstep._weightsync.ranks import RankSync
from lockstep._weightsync.session import Options
from lockstep._weightsync.vllm.servers import ServerSync
from lockstep._weightsync.weights import Source, Weights


class WeightSync:
    """Copies weights from the ranks that train into vLLM servers, or into ranks that generate.

    Every rank of the group constructs one at the same point, and later calls ``run`` at the same
    points::

        sync = WeightSync(send=model, to="http://host:8000")  # on trainer ranks
        sync.run()                                            # after each optimizer step

    Without ``to``, a rank of the group may send, receive, do both or do neither. Weights are
    matched by name. A DTensor is sharded as its placements say, a ZeRO-3 parameter as DeepSpeed
    has partitioned it, a plain tensor is whole, and ``lockstep.layouts`` describes the rest. Floats
    travel in the receiver's dtype.

    Args:
        send: This rank's weights: a module, a state dict, or a function that returns one. A PEFT
            model is sent with its adapters merged.
        receive: The weights to overwrite, in the same forms.
        to: The URL of a vLLM server, or a list of them. They refuse other trainers for as long as
            this object lives.
        api_key: The servers' key; by default, the variable ``VLLM_API_KEY``.
        address: Where the servers can reach the first rank; by default, the address from which it
            reaches them.
        ignore: Names to leave out of this rank's weights, with ``*`` for any text.
        process_group: The group of all ranks that make this call; by default, the world.
        bucket_size: The most bytes in one transfer, as a number or such as ``"64MiB"``. A rank
            keeps at most twice this as staging memory.
        deltas: Whether to send only what has changed, for which a sender keeps a copy of what it
            sends in the host's memory; by default, where that is faster.
        timeout: The longest wait, in seconds, for one transfer, for a server's answer, or for the
            other ranks to arrive.
        verify: Whether to compare checksums after each run, and with servers log-probabilities
            too. It is enough for one rank to ask.

    Attributes:
        to: The servers' URLs, as a list. Each run syncs those that the first rank then has in it.

    Raises:
        ValueError: On every rank, if a weight has no sender or no receiver, or if shapes or
            dtypes do not match.
        ConnectionError: If a server does not answer, or another trainer holds it.
    """

    def __init__(
        self,
        *,
        send: Source | None = None,
        receive: Source | Loader | None = None,
        to: str | Sequence[str] | None = None,
        api_key: str | None = None,
        address: str | None = None,
        ignore: Sequence[str] = (),
        process_group: "dist.ProcessGroup | None" = None,
        bucket_size: int | str = "64MiB",
        deltas: bool | None = None,
        timeout: float | timedelta = 600,
        verify: bool = False,
    ) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not isinstance(seconds, SupportsFloat) or not 0 < seconds < math.inf:
            raise ValueError(f"timeout is {timeout!r}, but must be a positive number of seconds")
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise ValueError("this process is not in process_group")
        if to is not None and receive is not None:
            raise ValueError("to= and receive= need a WeightSync each")
        group = world() if process_group is None else process_group
        ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        size = int(bucket_size) if isinstance(bucket_size, SupportsIndex) else bucket_size
        options, seconds = Options(size, None if deltas is None else bool(deltas)), float(seconds)
        self.to = to if isinstance(to, list) else [to] if isinstance(to, str) else list(to or ())
        self._verify, self._runs = verify, 0
        self._sync: RankSync | ServerSync
        if to is None:
            self._sync = RankSync(send, receive, ignore, group, options, seconds)
        else:
            weights = Weights("send", send, ignore)
            self._sync = ServerSync(weights, self.to, api_key, address, group, options, seconds)

    def run(self, *, verify: bool = False, block: bool = True, version: object = None) -> None:
        """Send the current weights, and return when every receiver has them.

        Args:
            verify: Whether to verify this run, even if not every run.
            block: If false, it returns once the weights are copied to the host's memory, and a
                thread sends that copy to the servers.
            version: What the servers report as their weights' version; by default, the number of
                this run, from 1.

        Raises:
            ConnectionError: If a rank or a server has died or is late, naming it. The other
                servers have been synced. Ranks may have a mix of old and new weights.
            RuntimeError: On every rank, if a state dict has gone stale or changed its layout, a
                weight has NaN or overflows, or two PEFT models would apply their adapters
                differently, in which case nothing was written; or if verifying finds a difference.
        """
        self._runs += 1
        verify = bool(verify or self._verify)
        if isinstance(self._sync, ServerSync):
            self._sync.run(self.to, verify, block, str(self._runs if version is None else version))
        elif not block or version is not None:
            raise ValueError("block= and version= are for a WeightSync with to=")
        else:
            self._sync.run(verify)

    def wait(self) -> None:
        """Wait for a run that did not block, and raise its error. The next run does so too."""
        if isinstance(self._sync, ServerSync):
            self._sync.wait()

    def release(self) -> None:
        """Let other trainers have the servers, after waiting for a run that did not block.

        Deleting this object, or the end of its process, does so too. A later run claims the
        servers again.
        """
        if isinstance(self._sync, ServerSync):
            self._sync.release()

    @property
    def summary(self) -> dict[str, int]:
        """The plan's figures, as ``lockstep reshard --json`` prints them; for vLLM, after a run."""
        return self._sync.session.summary if self._sync.session else {}

    @property
    def bytes_sent(self) -> int:
        """How many bytes all ranks sent in the last run."""
        return self._sync.session.bytes_sent if self._sync.session else 0
