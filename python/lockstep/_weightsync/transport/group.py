"""The transport among the ranks of a process group.

It follows NCCL's rules, which also satisfy gloo. All transfers are point to point and carry no
tags. They are started in batches, one batch at a time. Every rank takes part in the first batch.
"""

import contextlib
import secrets
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from lockstep._distributed.groups import gpu_name, have_own_gpus
from lockstep._upstream.torch.distributed import (
    PrefixStore,
    Store,
    gloo_backend,
    nccl_backend,
    start_as_one_batch,
    store_of,
)
from lockstep._weightsync.coordinator import Coordinator
from lockstep._weightsync.transport import Buffers, Transport, name_ranks
from lockstep._weightsync.transport.diagnosis import Diagnosis
from lockstep._weightsync.transport.shared_memory import SharedMemoryTransport

_UNUSED_TAG = 0x4C6F636B
"""A tag with which no rank sends, so that a receive with this tag always times out."""

_MIN_WAIT_SECONDS = 0.01
"""torch takes a timeout of zero to mean no timeout."""

_closed_backends: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""Why each backend was closed. A later transport over the same backend reports the reason."""

_rendezvous_counts: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()


def weight_transport(group: "dist.ProcessGroup | None", timeout: float) -> Transport:
    """Return a transport for the weights. It uses the group itself, unless the group has NCCL.

    A failure in the user's NCCL group would end the process. That group also has a timeout of its
    own, and may be bound to another GPU. So its ranks make a new connection. They use NCCL if each
    rank has a GPU to itself, which NCCL requires, and otherwise gloo through the host's memory.
    """
    if group is None or group.size() == 1:
        return SingleProcess()
    if "nccl" not in dist.get_backend_config(group):
        return GroupTransport(group, _own_store(group), timeout)
    store, gpus = _rendezvous(group, gpu_name() if torch.cuda.is_available() else "", timeout)
    rank, size, deadline = group.rank(), group.size(), timedelta(seconds=timeout)
    if not have_own_gpus(gpus):
        return GroupTransport(gloo_backend(store, rank, size, deadline), store, timeout)
    device = torch.device("cuda", torch.cuda.current_device())
    # NCCL's watchdog gets a longer timeout, so that the transport's own timeout expires first.
    backend = nccl_backend(store, rank, size, 2 * deadline, device)
    return GroupTransport(backend, store, timeout, device)


def control_transport(
    group: "dist.ProcessGroup | None", timeout: float, extra_seconds: float = 0
) -> Transport:
    """Return a new gloo connection that a thread can use, or close, while the group trains.

    The ranks wait ``timeout`` for each other to connect, and ``extra_seconds`` longer afterwards.
    """
    if group is None or group.size() == 1:
        return SingleProcess()
    store, _ = _rendezvous(group, "", timeout)
    backend = gloo_backend(store, group.rank(), group.size(), timedelta(seconds=timeout))
    return GroupTransport(backend, store, timeout + extra_seconds)


def _own_store(group: dist.ProcessGroup) -> Store:
    return PrefixStore("lockstep", store_of(group))


def _rendezvous(group: dist.ProcessGroup, value: str, timeout: float) -> tuple[Store, list[str]]:
    """Wait for all ranks, and return an unused part of their store and each rank's value.

    This goes through the store because a collective over NCCL would wait with no deadline.
    """
    _rendezvous_counts[group] = count = _rendezvous_counts.get(group, 0) + 1
    store = PrefixStore(f"rendezvous/{count}", _own_store(group))
    keys = [f"rank/{rank}" for rank in range(group.size())]
    store.set(keys[group.rank()], value)
    try:
        store.wait(keys, timedelta(seconds=timeout))
    except RuntimeError:
        absent = name_ranks(rank for rank, key in enumerate(keys) if not store.check([key]))
        raise ConnectionError(
            f"waited {timeout:g} s for {absent}\nhint: every rank of the group makes a WeightSync"
        ) from None
    return store, [each.decode() for each in store.multi_get(keys)]


class SingleProcess(Transport):
    """The transport of a process that has no peers."""

    rank, size = 0, 1

    def exchange(self, sends: Buffers, receives: Buffers) -> None:
        assert not sends
        assert not receives

    def guard(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


class _PeerLostError(Exception):
    """An exchange failed because of another rank. ``guard`` then finds out which rank."""


@contextlib.contextmanager
def _blaming_peers() -> Iterator[None]:
    try:
        yield
    except ConnectionError as error:
        raise _PeerLostError(str(error)) from error


class GroupTransport(Transport):
    """Sends through a process group, or through a bare gloo or NCCL backend."""

    def __init__(
        self, backend: Any, store: Store, timeout: float, device: torch.device = Transport.device
    ) -> None:
        self.rank, self.size, self.device = backend.rank(), backend.size(), device
        self._backend, self._store, self._timeout = backend, store, timeout
        self._local: SharedMemoryTransport | None = None
        prefix, self._secret = Coordinator(self).from_first(
            lambda: (secrets.token_hex(8), secrets.token_hex(32))
        )
        # The random prefix keeps a diagnosis from seeing the keys of an earlier job.
        self._store = PrefixStore(prefix, store)

    def listen(self) -> Any:
        if self.device.type != "cpu":
            return None
        self._local = SharedMemoryTransport(self.rank, self.size, self._secret, self._timeout)
        return self._local.advertise()

    def connect(self, addresses: Mapping[int, Any]) -> None:
        if self._local:
            with _blaming_peers():
                self._local.connect_neighbours(addresses)

    def shares_memory_with(self, peer: int) -> bool:
        return self._local is not None and self._local.shares_memory_with(peer)

    def exchange(self, sends: Buffers, receives: Buffers) -> None:
        """All ranks serve their own machine first, so the two stages cannot deadlock."""
        neighbours = self._local.neighbours if self._local else set()

        def select(buffers: Buffers, local: bool) -> Buffers:
            return [(peer, buffer) for peer, buffer in buffers if (peer in neighbours) == local]

        if self._local:
            with _blaming_peers():
                self._local.exchange(select(sends, local=True), select(receives, local=True))
        self._exchange_by_backend(select(sends, local=False), select(receives, local=False))

    def _exchange_by_backend(self, sends: Buffers, receives: Buffers) -> None:
        awaited = peers = [peer for peer, _ in [*receives, *sends]]
        if not peers:
            return
        deadline = time.monotonic() + self._timeout
        try:
            works = self._start(sends, receives)
            for index, work in enumerate(works):
                if len(works) == len(peers):
                    awaited = [peers[index]]
                seconds = max(deadline - time.monotonic(), _MIN_WAIT_SECONDS)
                if not work.wait(timedelta(seconds=seconds)):
                    raise RuntimeError("the transfer was aborted")
        except RuntimeError as error:
            timed_out = time.monotonic() >= deadline - _MIN_WAIT_SECONDS
            what = f"waited {self._timeout:g} s for" if timed_out else "lost its connection to"
            raise _PeerLostError(f"rank {self.rank} {what} {name_ranks(awaited)}") from error

    def _start(self, sends: Buffers, receives: Buffers) -> list[Any]:
        """Return a work for each buffer under gloo, and one work for the whole batch under NCCL."""

        def start() -> list[Any]:
            works = [self._backend.recv([buffer], peer, 0) for peer, buffer in receives]
            return works + [self._backend.send([buffer], peer, 0) for peer, buffer in sends]

        return start() if self.device.type == "cpu" else [start_as_one_batch(self._backend, start)]

    @property
    def broken(self) -> bool:
        return self._backend in _closed_backends

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        if self.broken:
            raise RuntimeError(
                f"an earlier failure closed the process group: {_closed_backends[self._backend]}\n"
                "hint: make a new process group, and a new WeightSync on it"
            )
        try:
            yield
        except BaseException as error:
            _closed_backends[self._backend] = repr(error)
            diagnosis = Diagnosis(self._store, self.rank, self.size)
            self._close_connections()
            if not isinstance(error, _PeerLostError):
                diagnosis.report_own_failure(error)
                raise
            _closed_backends[self._backend] = cause = f"{diagnosis.find_cause()} ({error})"
            raise ConnectionError(
                f"{cause}\nhint: the receivers may have a mix of old and new weights; make a "
                "new process group and a new WeightSync, and sync again"
            ) from error.__cause__

    def _close_connections(self) -> None:
        if self._local:
            self._local.close()
        if self.device.type != "cpu":
            with contextlib.suppress(RuntimeError):
                self._backend.abort()
            return
        # Gloo cannot abort, but it closes all its connections when a receive times out.
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                work = self._backend.recv([torch.empty(1)], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))
