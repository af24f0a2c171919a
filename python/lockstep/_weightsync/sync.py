"""The public class of weight sync."""

import math
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import SupportsFloat, SupportsIndex

import torch.distributed as dist

from lockstep._distributed import world
from lockstep._weightsync.loader import Loader
from lockstep._weightsync.owners import PASS_THE_MODEL
from lockstep._weightsync.ranks import RankSync
from lockstep._weightsync.reader import Source, WeightReader
from lockstep._weightsync.session import Options
from lockstep._weightsync.vllm.trainer import ServerSync


class WeightSync:
    """Copies weights from the ranks that train to vLLM servers, or to other ranks.

    Every rank of the process group must construct a ``WeightSync`` at the same point of the
    program, and must later call ``run`` at the same points::

        sync = WeightSync(send=model, to="http://host:8000")  # on every trainer rank
        sync.run()                                            # after each optimizer step

    Without ``to``, the receivers are ranks of the group. Each rank may then pass ``send``,
    ``receive``, both or neither.

    Weights are matched by name, and the two sides may shard them differently. A DTensor is sharded
    as its placements say, and a ZeRO-3 parameter as DeepSpeed has partitioned it. A plain tensor
    counts as the whole weight, unless ``lockstep.layouts`` describes it as a part. Floating-point
    weights are cast to the receiver's dtype before they are sent.

    Args:
        send: The weights that this rank sends: a module, a state dict, or a function that returns
            a state dict. A PEFT model is sent with its adapters merged, unless the receivers have
            adapters too.
        receive: The weights that this rank overwrites, in the same forms as ``send``, or the
            result of ``lockstep.layouts.vllm``.
        to: The URL of a vLLM server, or a list of URLs. The servers refuse other trainers for as
            long as this object lives.
        api_key: The servers' API key. The default is the environment variable ``VLLM_API_KEY``.
        address: The address at which the servers can reach the first rank. The default is the
            address from which that rank reaches the servers.
        ignore: Names of weights that this rank leaves out. A ``*`` stands for any text.
        process_group: The group of all ranks that make this call. The default is the world.
        bucket_size: The largest size of one transfer, in bytes or as a text such as ``"64MiB"``. A
            rank keeps at most twice this size as staging memory.
        deltas: Whether to send only the bytes that have changed since the last run. For that, a
            sender keeps a copy of what it sends in the host's memory. By default, deltas are used
            where they are faster.
        timeout: The longest wait, in seconds, for one transfer, for a server's answer, or for the
            other ranks to arrive.
        verify: Whether to compare checksums of both sides' weights after each run. With ``to``,
            log-probabilities are compared too. All ranks verify if any rank asks for it.

    Attributes:
        to: The list of the servers' URLs. You may change it between runs. Each run syncs the
            servers that are in the first rank's list.

    Raises:
        ValueError: If a weight has no sender or no receiver, or if shapes or dtypes do not match.
            Every rank raises it.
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
        self._sender = sender = WeightReader("send", send, ignore)
        self._sync: RankSync | ServerSync
        if to is None:
            self._sync = RankSync(sender, receive, ignore, group, options, seconds)
        else:
            self._sync = ServerSync(sender, self.to, api_key, address, group, options, seconds)

    def run(self, *, verify: bool = False, block: bool = True, version: object = None) -> None:
        """Send the current weights, and return when every receiver has them.

        Args:
            verify: Whether to verify this run, even if the constructor was not given ``verify``.
            block: If false, the call returns as soon as the weights are copied to the host's
                memory, and a thread sends that copy. This needs ``to``.
            version: What the servers report as the version of their weights. The default is the
                number of this run, counted from 1. This needs ``to``.

        Raises:
            ConnectionError: If a rank or a server has died or is late. The error names it. The
                other servers have been synced. Receiving ranks may have a mix of old and new
                weights.
            RuntimeError: If a state dict has gone stale or changed its layout, if a weight has NaN
                or overflows a receiver's dtype, or if two PEFT models apply their adapters
                differently. Nothing has been written in those cases. It is also raised if
                verifying finds a difference. Every rank raises it.
        """
        self._runs += 1
        verify = bool(verify or self._verify)
        if isinstance(self._sync, ServerSync):
            self._sync.run(self.to, verify, block, str(self._runs if version is None else version))
        elif not block or version is not None:
            raise ValueError("block= and version= are for a WeightSync with to=")
        else:
            self._sync.run(verify)
        if self._sender.is_unchanged_copy:
            warnings.warn(
                "the tensors in send= share memory with no model and have not changed since the "
                f"last run, so the same weights are sent again\n{PASS_THE_MODEL}",
                stacklevel=2,
            )

    def wait(self) -> None:
        """Wait until a run with ``block=False`` has ended. The next ``run`` also waits for it.

        Raises:
            ConnectionError: If that run failed for a reason that ``run`` lists.
            RuntimeError: Likewise.
        """
        if isinstance(self._sync, ServerSync):
            self._sync.wait()

    def release(self) -> None:
        """Let other trainers use the servers. This first calls ``wait``.

        Deleting this object, or ending its process, also releases the servers. A later ``run``
        takes the servers again.
        """
        if isinstance(self._sync, ServerSync):
            self._sync.release()

    @property
    def summary(self) -> dict[str, int]:
        """The plan's figures, as ``lockstep reshard --json`` prints them.

        If the receivers are vLLM's, the dict is empty until the first run has made the plan.
        """
        return self._sync.session.summary if self._sync.session else {}

    @property
    def bytes_sent(self) -> int:
        """How many bytes all ranks together sent in the last run."""
        return self._sync.session.bytes_sent if self._sync.session else 0
