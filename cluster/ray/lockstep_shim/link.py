"""The shim's end of the link, which ../link.go and ../frame.go describe."""

import asyncio
import shutil
import struct
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

BEAT, TURN, CLAIM, WAITING, ANSWER = b"b", b"t", b"c", b"w", b"a"
OPEN, DATA, CREDIT, CLOSE = b"o", b"d", b"+", b"x"

HEADER = struct.Struct(">cII")
PAGE_SIZE = 8 << 20
LAPSE = 15.0  # seconds of silence after which the driver counts as gone


class Frame(NamedTuple):
    kind: bytes
    number: int
    payload: bytes


class Lapse(Exception):
    """Nothing has come from the driver for too long."""


class Link:
    """Writes frames to pages in a new folder, and reads them from the parcels that take returns.

    take(n) removes the parcel with that number from the store, or returns None if it is not there.
    """

    def __init__(self, folder: Path, take: Callable[[int], bytes | None]) -> None:
        folder.mkdir()
        self._folder = folder
        self._page = 0
        self._log = (folder / "0").open("wb")
        self._take = take
        self._parcels = 0
        self._inbox: deque[Frame] = deque()
        self._heard = time.monotonic()
        self.send(BEAT)  # The dashboard answers a request for a log only once it has a byte.

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def send(self, kind: bytes, number: int = 0, payload: bytes = b"") -> None:
        try:
            if self._log.tell() >= PAGE_SIZE:
                following = (self._folder / str(self._page + 1)).open("wb")
                self._log.write(HEADER.pack(TURN, self._page, 0))
                self._log.close()
                self._page, self._log = self._page + 1, following
            self._log.write(HEADER.pack(kind, number, len(payload)) + payload)
            self._log.flush()
        except OSError as error:  # No frame can follow half a frame.
            sys.exit(f"cannot write to {self._folder}: {error.strerror}")

    async def receive(self) -> Frame:
        """Returns the next frame that is not the link's own business, or raises Lapse."""
        while True:
            while not self._inbox:
                await self._fetch()
            frame = self._inbox.popleft()
            if frame.kind == TURN:
                (self._folder / str(frame.number)).unlink(missing_ok=True)
            elif frame.kind != BEAT:
                return frame

    async def _fetch(self) -> None:
        await asyncio.sleep(0)  # Let the streams work between parcels.
        while (parcel := self._take(self._parcels)) is None:
            # The store has to be polled: often during an exchange, and seldom in a lull.
            silence = time.monotonic() - self._heard
            if silence > LAPSE:
                await asyncio.sleep(0.25)
                raise Lapse(f"the job heard nothing from its driver for {LAPSE:.0f} s")
            await asyncio.sleep(min(0.001 + silence / 20, 0.02))
        self._parcels += 1
        self._heard = time.monotonic()
        end = 0
        while end < len(parcel):
            kind, number, size = HEADER.unpack_from(parcel, end)
            start = end + HEADER.size
            end = start + size
            self._inbox.append(Frame(kind, number, parcel[start:end]))
