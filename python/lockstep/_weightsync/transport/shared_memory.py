"""The transport between ranks of one machine, which moves large messages through shared memory.

TCP over loopback takes several times the processor time of two copies. So each pair of ranks shares
a small buffer with two slots for each direction. In each *turn*, the sender fills one slot while
the receiver empties the other. After each turn the two ranks exchange one byte over a socket, which
also detects a rank that is dead or late. Gloo is not used for that byte, because gloo's thread
spins when cores are scarce.

The buffer is an anonymous file, so nothing is left behind when a rank is killed. If two ranks
cannot share the file, for example because they belong to different users, they use only the socket.
"""

import contextlib
import itertools
import mmap
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep._weightsync.transport import Buffers
from lockstep._weightsync.transport.sockets import SocketTransport

SLOT_BYTES = 4 << 20
"""The size of a slot, which must stay in the processor's cache. Tuned on an AMD EPYC with
bench/weight_sync.py."""

MIN_SHARED_BYTES = 1 << 16
"""Smaller messages go over the socket, where they cost little more than the byte of a turn."""

Bytes = NDArray[np.uint8]
Turn = list[tuple[Bytes, slice]]
"""The parts of messages that fill a slot in one turn, each with its place in the slot."""


class _PairBuffer:
    """One rank's end of the buffer that a pair of ranks share."""

    def __init__(self, descriptor: int, lower: bool) -> None:
        memory = np.frombuffer(mmap.mmap(descriptor, 4 * SLOT_BYTES), np.uint8)
        self.own_byte, self.their_byte = torch.zeros(2, 1, dtype=torch.uint8)
        up, down = map(itertools.cycle, memory.reshape(2, 2, SLOT_BYTES))
        self._outgoing_slots, self._incoming_slots = (up, down) if lower else (down, up)

    def write(self, turn: Turn) -> None:
        slot = next(self._outgoing_slots)
        for part, place in turn:
            slot[place] = part

    def read(self, turn: Turn) -> None:
        slot = next(self._incoming_slots)
        for part, place in turn:
            part[:] = slot[place]


class SharedMemoryTransport(SocketTransport):
    """The messages that a rank sends to a peer in one exchange must be received in one exchange.

    Attributes:
        neighbours: The peers that are on this machine. This transport reaches no others.
    """

    def __init__(self, rank: int, size: int, secret: str, timeout: float) -> None:
        super().__init__(rank, size, secret, timeout, "127.0.0.1")
        self.neighbours: set[int] = set()
        self._pair_buffers: dict[int, _PairBuffer] = {}
        self._machine: str | None = None

    def advertise(self) -> Any:
        """Return this rank's machine and its address there, or None if this is not Linux."""
        with contextlib.suppress(OSError):
            self._machine, address = machine_id(), self.listen()
            return self._machine, address
        return None

    def connect_neighbours(self, advertised: Mapping[int, Any]) -> None:
        """Connect to the peers on this machine, given what ``advertise`` returned on each peer.

        The lower rank of each pair makes the file. The higher rank tries to open the file, and
        answers whether it could.
        """
        addresses = {
            peer: ad[1] for peer, ad in advertised.items() if ad and ad[0] == self._machine
        }
        self.connect(addresses)
        self.neighbours = set(addresses)
        higher, lower = (
            [p for p in addresses if p > self.rank],
            [p for p in addresses if p < self.rank],
        )
        with contextlib.ExitStack() as files:
            made = {peer: _make_file(files) for peer in higher}
            offers = self._exchange_numbers(made, lower, 3)
            opened = {peer: _open_file(files, *offers[peer]) for peer in lower}
            answers = self._exchange_numbers(
                {p: [fd is not None] for p, fd in opened.items()}, higher, 1
            )
            shared = opened | {peer: made[peer][1] for peer in higher if answers[peer] == [1]}
            for peer, descriptor in shared.items():
                if descriptor is not None:
                    self._pair_buffers[peer] = _PairBuffer(descriptor, self.rank < peer)

    def shares_memory_with(self, peer: int) -> bool:
        return peer in self._pair_buffers

    def _exchange_numbers(
        self, numbers_by_peer: Mapping[int, list[int]], senders: Iterable[int], count: int
    ) -> dict[int, list[int]]:
        """Send numbers to some peers, and return ``count`` numbers from each sender."""
        outgoing = {
            peer: torch.tensor(numbers, dtype=torch.int64)
            for peer, numbers in numbers_by_peer.items()
        }
        incoming = {peer: torch.zeros(count, dtype=torch.int64) for peer in senders}
        super().exchange(
            *([(p, t.view(torch.uint8)) for p, t in way.items()] for way in (outgoing, incoming))
        )
        return {peer: numbers.tolist() for peer, numbers in incoming.items()}

    def exchange(self, sends: Buffers, receives: Buffers) -> None:
        (sends, writes), (receives, reads) = (
            self._split_by_route(sends),
            self._split_by_route(receives),
        )
        while sends or receives or writes or reads:
            peers = sorted({*writes, *reads})
            for peer, turn in _next_turns(writes):
                self._pair_buffers[peer].write(turn)
            # A peer's byte says that it has filled this turn's slot, and emptied the last turn's.
            super().exchange(
                [*sends, *((peer, self._pair_buffers[peer].own_byte) for peer in peers)],
                [*receives, *((peer, self._pair_buffers[peer].their_byte) for peer in peers)],
            )
            sends = receives = []
            for peer, turn in _next_turns(reads):
                self._pair_buffers[peer].read(turn)

    def _split_by_route(self, messages: Buffers) -> tuple[Buffers, dict[int, list[Turn]]]:
        """Return the messages that use a socket, and each peer's turns for the other messages."""
        direct, shared = [], dict[int, list[Bytes]]()
        for peer, buffer in messages:
            if peer in self._pair_buffers and len(buffer) >= MIN_SHARED_BYTES:
                shared.setdefault(peer, []).append(buffer.numpy())
            else:
                direct.append((peer, buffer))
        return direct, {peer: _turns(buffers) for peer, buffers in shared.items()}


def machine_id() -> str:
    """Return a name that is equal on two ranks if they share a Linux kernel and its loopback."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{os.uname().nodename} {boot} {os.readlink('/proc/self/ns/net')}"


def _turns(buffers: Iterable[Bytes]) -> list[Turn]:
    turns: list[Turn] = []
    used = SLOT_BYTES
    for rest in buffers:
        while len(rest):
            if used == SLOT_BYTES:
                turns.append([])
                used = 0
            part, rest = rest[: SLOT_BYTES - used], rest[SLOT_BYTES - used :]
            turns[-1].append((part, slice(used, used := used + len(part))))
    return turns


def _next_turns(turns: dict[int, list[Turn]]) -> list[tuple[int, Turn]]:
    """Take each peer's next turn, and forget the peers that have no more."""
    taken = [(peer, left.pop(0)) for peer, left in turns.items()]
    for peer in [peer for peer, left in turns.items() if not left]:
        del turns[peer]
    return taken


def _make_file(files: contextlib.ExitStack) -> list[int]:
    """Return this process's id, a new file's descriptor and the number in its name, or zeros."""
    number = secrets.randbits(63)
    with contextlib.suppress(OSError, AttributeError):  # Some builds of Python lack the call.
        descriptor = os.memfd_create(f"lockstep-{number}")
        files.callback(os.close, descriptor)
        os.ftruncate(descriptor, 4 * SLOT_BYTES)
        return [os.getpid(), descriptor, number]
    return [0, 0, 0]


def _open_file(files: contextlib.ExitStack, process: int, theirs: int, number: int) -> int | None:
    """Open a peer's file, after checking its name: process ids differ between containers."""
    path = f"/proc/{process}/fd/{theirs}"
    with contextlib.suppress(OSError):
        if f"memfd:lockstep-{number}" in os.readlink(path):
            descriptor = os.open(path, os.O_RDWR)
            files.callback(os.close, descriptor)
            return descriptor
    return None
