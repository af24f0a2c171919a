"""The transport among the ranks of a process group.

Everything is point to point, in batches that are waited for one at a time and carry no tags. The
first batch has every rank in it. Those are NCCL's rules, and gloo needs less.
"""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from lockstep._distributed.groups import gpu_name, have_own_gpus
from lockstep._upstream.torch.distributed import store_of
from lockstep._weightsync.link import announce
from lockstep._weightsync.transport import Messages, Transport, name_ranks
from lockstep._weightsync.transport.rollcall import RollCall
from lockstep._weightsync.transport.shared import SharedMemory

_HANG_UP_TAG = 0x4C6F636B

_closed: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""Why each backend was closed. That outlasts the transport that closed it."""

_meetings: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()


class _LostError(Exception):
    """An exchange with some peers failed."""


@contextlib.contextmanager
def _as_lost() -> Iterator[None]:
    try:
        yield
    except ConnectionError as error:
        raise _LostError(str(error)) from error


class Alone(Transport):
    """A process with no group."""

    rank, size = 0, 1

    def exchange(self, sends: Messages, receives: Messages) -> None:
        assert not sends
        assert not receives

    def guard(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


def for_weights(group: "dist.ProcessGroup | None", timeout: float) -> Transport:
    """Return a transport over the group itself, unless that is NCCL's.

    A failure in the user's NCCL group would end the process, its watchdog has a timeout of its own,
    and it may be bound to another GPU. So the ranks then connect anew: by NCCL if each has a GPU to
    itself, which NCCL requires, and otherwise by gloo through the host's memory.
    """
    if group is None or group.size() == 1:
        return Alone()
    if "nccl" not in dist.get_backend_config(group):
        return Group(group, _store_of(group), timeout)
    store, gpus = _meet(group, gpu_name() if torch.cuda.is_available() else "", timeout)
    if not have_own_gpus(gpus):
        return Group(_gloo(store, group, timeout), store, timeout)
    device = torch.device("cuda", torch.cuda.current_device())
    return Group(_nccl(store, group, timeout, device), store, timeout, device)


def for_decisions(group: "dist.ProcessGroup | None", timeout: float, slack: float = 0) -> Transport:
    """Return a transport that a thread can use, and close, while the group goes on training.

    Once the ranks have met, they wait ``slack`` seconds longer than the timeout for each other.
    """
    if group is None or group.size() == 1:
        return Alone()
    store, _ = _meet(group, "", timeout)
    return Group(_gloo(store, group, timeout), store, timeout + slack)


def _store_of(group: dist.ProcessGroup) -> Store:
    return PrefixStore("lockstep", store_of(group))


def _meet(group: dist.ProcessGroup, word: str, timeout: float) -> tuple[Store, list[str]]:
    """Return a store for these ranks, and each one's word. NCCL would wait with no deadline."""
    _meetings[group] = _meetings.get(group, 0) + 1
    store = PrefixStore(f"meeting/{_meetings[group]}", _store_of(group))
    keys = [f"rank/{rank}" for rank in range(group.size())]
    store.set(keys[group.rank()], word)
    try:
        store.wait(keys, timedelta(seconds=timeout))
    except RuntimeError:
        absent = name_ranks(rank for rank, key in enumerate(keys) if not store.check([key]))
        raise ConnectionError(
            f"waited {timeout:g} s for {absent}\nhint: every rank of the group makes a WeightSync"
        ) from None
    return store, [value.decode() for value in store.multi_get(keys)]


def _gloo(store: Store, group: dist.ProcessGroup, timeout: float) -> Any:
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timedelta(seconds=timeout))


def _nccl(store: Store, group: dist.ProcessGroup, timeout: float, device: torch.device) -> Any:
    kind: Any = dist.ProcessGroupNCCL
    options = kind.Options()
    options._timeout = timedelta(seconds=2 * timeout)  # so that ours comes first
    bound = [device] if kind.__name__ == "ProcessGroupNCCL2" else []  # the older follows tensors
    # 2 aborts the communicator after an error, where the usual 1 aborts the process.
    with mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
        return kind(store, group.rank(), group.size(), options, *bound)


class Group(Transport):
    """A process group, or one of torch's backends, which sends and receives in the same way."""

    def __init__(
        self, backend: Any, store: Store, timeout: float, device: torch.device = Transport.device
    ) -> None:
        self.rank, self.size, self.device = backend.rank(), backend.size(), device
        self._backend, self._store, self._timeout = backend, store, timeout
        self._local: SharedMemory | None = None
        name, self._secret = announce(self, lambda: (secrets.token_hex(8), secrets.token_hex(32)))
        # A name of its own, so that a roll call cannot see the keys of an earlier job.
        self._store = PrefixStore(name, store)

    def listen(self) -> Any:
        if self.device.type != "cpu":
            return None
        self._local = SharedMemory(self.rank, self.size, self._secret, self._timeout)
        return self._local.advertise()

    def connect(self, addresses: Mapping[int, Any]) -> None:
        if self._local:
            with _as_lost():
                self._local.connect_neighbours(addresses)

    def shares_memory_with(self, peer: int) -> bool:
        return self._local is not None and self._local.shares_memory_with(peer)

    def exchange(self, sends: Messages, receives: Messages) -> None:
        """All ranks serve their own machine first, so none waits for a peer that waits for it."""
        near = self._local.neighbours if self._local else set()
        if self._local:
            with _as_lost():
                self._local.exchange(*([m for m in ms if m[0] in near] for ms in (sends, receives)))
        self._exchange(*([m for m in ms if m[0] not in near] for ms in (sends, receives)))

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        suspects = peers = [peer for peer, _ in [*receives, *sends]]
        if not peers:
            return
        deadline = time.monotonic() + self._timeout
        try:
            works = self._start(sends, receives)
            for index, work in enumerate(works):
                if len(works) == len(peers):
                    suspects = [peers[index]]
                # A timeout of zero would mean none.
                if not work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01))):
                    raise RuntimeError("the transfer was aborted")
        except RuntimeError as error:
            late = time.monotonic() >= deadline - 0.01
            what = f"waited {self._timeout:g} s for" if late else "lost its connection to"
            raise _LostError(f"rank {self.rank} {what} {name_ranks(suspects)}") from error

    def _start(self, sends: Messages, receives: Messages) -> list[Any]:
        """Return a work for each message, or from NCCL one for the whole batch."""
        backend, batched = self._backend, self.device.type != "cpu"
        if batched:
            backend._start_coalescing()
        works = [backend.recv([buffer], peer, 0) for peer, buffer in receives]
        works += [backend.send([buffer], peer, 0) for peer, buffer in sends]
        return [backend._end_coalescing()] if batched else works

    @property
    def broken(self) -> bool:
        return self._backend in _closed

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        if self.broken:
            raise RuntimeError(
                f"an earlier failure closed the process group: {_closed[self._backend]}\n"
                "hint: make a new process group, and a new WeightSync on it"
            )
        try:
            yield
        except BaseException as error:
            _closed[self._backend] = repr(error)
            roll = RollCall(self._store, self.rank, self.size)
            self._hang_up()
            if not isinstance(error, _LostError):
                roll.report_failure(error)
                raise
            _closed[self._backend] = verdict = f"{roll.call()} ({error})"
            raise ConnectionError(
                f"{verdict}\nhint: the receivers may have a mix of old and new weights; make a "
                "new process group and a new WeightSync, and sync again"
            ) from error.__cause__

    def _hang_up(self) -> None:
        if self._local:
            self._local.close()
        if self.device.type != "cpu":
            with contextlib.suppress(RuntimeError):
                self._backend.abort()
            return
        # Gloo cannot abort, but closes all its connections when a receive times out.
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                work = self._backend.recv([torch.empty(1)], peer, _HANG_UP_TAG)
                work.wait(timedelta(milliseconds=1))
