"""Talks to the other ranks, always with a deadline.

Everything is point to point within one group, in batches that are waited for one at a time and
carry no tags. The first batch has every rank in it. Those are NCCL's rules, and gloo needs less.
"""

import contextlib
import pickle
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from lockstep._weightsync.rollcall import RollCall, name_ranks

Report = TypeVar("Report")
Answer = TypeVar("Answer")
Messages = Sequence[tuple[int, torch.Tensor]]

_HANG_UP_TAG = 0x4C6F636B

_closed: WeakKeyDictionary[dist.ProcessGroup, str] = WeakKeyDictionary()
"""Why each group was closed. That outlasts the link that closed it."""


class _LostError(Exception):
    """An exchange with some peers failed."""


class _Failure:
    """An exception on its way to the other ranks."""

    def __init__(self, error: Exception, rank: int | None = None) -> None:
        self.kind = ValueError if isinstance(error, ValueError) else RuntimeError
        text = str(error) if isinstance(error, self.kind) else f"{type(error).__name__}: {error}"
        self.message = text if rank is None else f"on rank {rank}: {text}"


def _device(group: dist.ProcessGroup) -> torch.device:
    """Return where messages must be. Gloo lists CUDA, but cannot send from it point to point."""
    for pair in dist.get_backend_config(group).split(","):
        kind, _, backend = pair.partition(":")
        if kind != "cpu" and backend != "gloo" and torch.get_device_module(kind).is_available():
            return torch.device(kind, torch.get_device_module(kind).current_device())
    return torch.device("cpu")


class Link:
    """A process group, or this process alone if that is None."""

    def __init__(self, group: "dist.ProcessGroup | None", timeout: float) -> None:
        self._group, self._timeout = group, timeout
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.device = torch.device("cpu") if group is None else _device(group)
        self._name = "new"

    def introduce(self) -> None:
        """Agree on a name, so that a roll call cannot see the keys of an earlier job."""
        self._name = self.decide(lambda: None, lambda _: [secrets.token_hex(8)] * self.size)

    def decide(
        self, report: Callable[[], Report], judge: Callable[[list[Report]], Sequence[Answer]]
    ) -> Answer:
        """Have the first rank judge all ranks' reports, and return its answer to this one.

        If either function raises anywhere, every rank raises, and the link stays usable.
        """
        cause: Exception | None = None
        try:
            mine: Report | _Failure = report()
        except Exception as error:
            cause, mine = error, _Failure(error, self.rank)

        with self.guard():
            if self.rank > 0:
                self._send_objects({0: mine})
                (answer,) = self._receive_objects([0])
            else:
                reports: list[Any] = [mine, *self._receive_objects(range(1, self.size))]
                failures = [item for item in reports if isinstance(item, _Failure)]
                try:
                    answers: Sequence[Any] = failures[:1] * self.size or judge(reports)
                except Exception as error:
                    cause, answers = error, [_Failure(error)] * self.size
                self._send_objects({rank: answers[rank] for rank in range(1, self.size)})
                answer = answers[0]
        if cause is not None:
            raise cause
        if isinstance(answer, _Failure):
            raise answer.kind(answer.message)
        return answer  # type: ignore[no-any-return]

    def exchange(self, sends: Messages, receives: Messages) -> None:
        """Start sends and receives together, and wait for all. Call it inside a guard."""
        operations = [
            dist.P2POp(operation, tensor, group=self._group, group_peer=peer)
            for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in messages
        ]
        if not operations:
            return
        deadline, peers = time.monotonic() + self._timeout, [op.group_peer for op in operations]
        suspects = peers
        try:
            works = dist.batch_isend_irecv(operations)
            for index, work in enumerate(works):
                if len(works) == len(peers):  # NCCL has one for the whole batch
                    suspects = [peers[index]]
                # A timeout of zero would mean none.
                if not work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01))):
                    raise RuntimeError("the transfer was aborted")
        except RuntimeError as error:
            late = time.monotonic() >= deadline - 0.01
            what = f"waited {self._timeout:g} s for" if late else "lost its connection to"
            raise _LostError(f"rank {self.rank} {what} {name_ranks(suspects)}") from error

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Make a failure on this rank an error on all, which names the rank that caused it."""
        if self._group is not None and self._group in _closed:
            raise RuntimeError(
                f"an earlier failure closed the process group: {_closed[self._group]}\n"
                "hint: make a new process group, and a new WeightSync on it"
            )
        try:
            yield
        except BaseException as error:
            if self._group is None or self.size == 1:
                raise
            _closed[self._group] = repr(error)
            roll = RollCall(self._group, self._name)
            self._hang_up(self._group)
            if not isinstance(error, _LostError):
                roll.report_failure(error)
                raise
            _closed[self._group] = verdict = f"{roll.call()} ({error})"
            raise ConnectionError(
                f"{verdict}\nhint: the receivers may have a mix of old and new weights, and "
                "the process group is closed; make a new one, and sync again"
            ) from error.__cause__

    def _hang_up(self, group: dist.ProcessGroup) -> None:
        """Close this rank's connections, so that its peers fail now and not at their deadlines."""
        if self.device.type != "cpu":
            with contextlib.suppress(RuntimeError):
                group.abort()
            return
        # Gloo cannot abort, but closes all its connections when a receive times out.
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, _HANG_UP_TAG).wait(timedelta(milliseconds=1))

    def _send_objects(self, objects: dict[int, Any]) -> None:
        """Send sizes, then pickles. None, which is the usual message, is just a size of 0."""
        bodies = {
            peer: torch.frombuffer(bytearray(pickle.dumps(item)), dtype=torch.uint8).to(self.device)
            for peer, item in objects.items()
            if item is not None
        }
        sizes = torch.tensor([[len(bodies.get(peer, ()))] for peer in objects], device=self.device)
        self.exchange(list(zip(objects, sizes, strict=True)), [])
        self.exchange(list(bodies.items()), [])

    def _receive_objects(self, peers: Sequence[int]) -> list[Any]:
        sizes = torch.zeros(len(peers), 1, dtype=torch.int64, device=self.device)
        self.exchange([], list(zip(peers, sizes, strict=True)))
        bodies = {
            peer: torch.empty(size, dtype=torch.uint8, device=self.device)
            for peer, (size,) in zip(peers, sizes.tolist(), strict=True)
            if size
        }
        self.exchange([], list(bodies.items()))
        return [pickle.loads(bodies[p].cpu().numpy().data) if p in bodies else None for p in peers]
