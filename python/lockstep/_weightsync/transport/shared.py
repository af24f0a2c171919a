"""The transport between ranks of one machine, which moves large messages through shared memory.

TCP over loopback takes several times the processor time of two copies. So each pair of ranks shares
a small buffer with two slots for each direction: the sender fills one slot while the receiver
empties the other. At each turn they exchange one byte over a socket, which also notices a rank that
is dead or late. Gloo is not used for that byte, since its thread spins when cores are scarce.

The buffer is an anonymous file, so nothing is left behind when a rank is killed. A pair that cannot
share one, because its ranks belong to different users for example, uses only the socket.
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

from lockstep._weightsync.transport import Messages
from lockstep._weightsync.transport.sockets import Sockets

SLOT_BYTES = 4 << 20
"""Small enough to stay in the processor's cache. Tuned on an AMD EPYC with bench/weight_sync.py."""

MIN_SHARED_BYTES = 1 << 16
"""A smaller message costs the socket little more than the byte that would announce it."""

Bytes = NDArray[np.uint8]
Turn = list[tuple[Bytes, slice]]
"""The parts of messages that fill a slot once, each with its place in the slot."""


class _Channel:
    """One rank's end of the buffer that a pair of ranks share."""

    def __init__(self, descriptor: int, lower: bool) -> None:
        memory = np.frombuffer(mmap.mmap(descriptor, 4 * SLOT_BYTES), np.uint8)
        self.own_byte, self.their_byte = torch.zeros(2, 1, dtype=torch.uint8)
        up, down = map(itertools.cycle, memory.reshape(2, 2, SLOT_BYTES))
        self._going, self._coming = (up, down) if lower else (down, up)

    def write(self, turn: Turn) -> None:
        slot = next(self._going)
        for part, place in turn:
            slot[place] = part

    def read(self, turn: Turn) -> None:
        slot = next(self._coming)
        for part, place in turn:
            part[:] = slot[place]


class SharedMemory(Sockets):
    """The messages that a rank sends to a peer in one exchange must be received in one exchange.

    Attributes:
        neighbours: The peers that are on this machine. It can exchange with no others.
    """

    def __init__(self, rank: int, size: int, secret: str, timeout: float) -> None:
        super().__init__(rank, size, secret, timeout, "127.0.0.1")
        self.neighbours: set[int] = set()
        self._channels: dict[int, _Channel] = {}
        self._machine: str | None = None

    def advertise(self) -> Any:
        """Return this rank's machine and its address there, or None if this is not Linux."""
        with contextlib.suppress(OSError):
            self._machine, address = machine(), self.listen()
            return self._machine, address
        return None

    def connect_neighbours(self, advertised: Mapping[int, Any]) -> None:
        """The lower rank of each pair makes a file, and the higher says whether it has the file."""
        near = {peer: ad[1] for peer, ad in advertised.items() if ad and ad[0] == self._machine}
        self.connect(near)
        self.neighbours = set(near)
        higher, lower = [p for p in near if p > self.rank], [p for p in near if p < self.rank]
        with contextlib.ExitStack() as files:
            made = {peer: _make_file(files) for peer in higher}
            offers = self._tell(made, lower, 3)
            opened = {peer: _open_file(files, *offers[peer]) for peer in lower}
            answers = self._tell({p: [fd is not None] for p, fd in opened.items()}, higher, 1)
            shared = opened | {peer: made[peer][1] for peer in higher if answers[peer] == [1]}
            for peer, descriptor in shared.items():
                if descriptor is not None:
                    self._channels[peer] = _Channel(descriptor, self.rank < peer)

    def shares_memory_with(self, peer: int) -> bool:
        return peer in self._channels

    def _tell(
        self, told: Mapping[int, list[int]], speakers: Iterable[int], count: int
    ) -> dict[int, list[int]]:
        """Send numbers to some peers, and return the ``count`` numbers of each speaker."""
        going = {peer: torch.tensor(numbers, dtype=torch.int64) for peer, numbers in told.items()}
        coming = {peer: torch.zeros(count, dtype=torch.int64) for peer in speakers}
        super().exchange(
            *([(p, t.view(torch.uint8)) for p, t in way.items()] for way in (going, coming))
        )
        return {peer: numbers.tolist() for peer, numbers in coming.items()}

    def exchange(self, sends: Messages, receives: Messages) -> None:
        (sends, writes), (receives, reads) = self._divide(sends), self._divide(receives)
        while sends or receives or writes or reads:
            peers = sorted({*writes, *reads})
            for peer, turn in _next_turns(writes):
                self._channels[peer].write(turn)
            # A peer's byte says that it has filled this turn's slot, and emptied the last turn's.
            super().exchange(
                [*sends, *((peer, self._channels[peer].own_byte) for peer in peers)],
                [*receives, *((peer, self._channels[peer].their_byte) for peer in peers)],
            )
            sends = receives = []
            for peer, turn in _next_turns(reads):
                self._channels[peer].read(turn)

    def _divide(self, messages: Messages) -> tuple[Messages, dict[int, list[Turn]]]:
        """Return the messages for the sockets, and by peer the turns of the others."""
        direct, shared = [], dict[int, list[Bytes]]()
        for peer, buffer in messages:
            if peer in self._channels and len(buffer) >= MIN_SHARED_BYTES:
                shared.setdefault(peer, []).append(buffer.numpy())
            else:
                direct.append((peer, buffer))
        return direct, {peer: _turns(buffers) for peer, buffers in shared.items()}


def machine() -> str:
    """Return a name that ranks have in common if they share a Linux kernel and its loopback."""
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
    """Return this process, the file's descriptor and the number in its name; or else zeros."""
    number = secrets.randbits(63)
    with contextlib.suppress(OSError, AttributeError):  # Some builds of Python lack the call.
        descriptor = os.memfd_create(f"lockstep-{number}")
        files.callback(os.close, descriptor)
        os.ftruncate(descriptor, 4 * SLOT_BYTES)
        return [os.getpid(), descriptor, number]
    return [0, 0, 0]


def _open_file(files: contextlib.ExitStack, process: int, theirs: int, number: int) -> int | None:
    """Open a peer's file. Its name is checked, since another container has other process ids."""
    path = f"/proc/{process}/fd/{theirs}"
    with contextlib.suppress(OSError):
        if f"memfd:lockstep-{number}" in os.readlink(path):
            descriptor = os.open(path, os.O_RDWR)
            files.callback(os.close, descriptor)
            return descriptor
    return None
