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
PAGE_SIZE = 2 << 20
UNREAD_PAGES = 2
PLACEHOLDER = b"-"  # for the next page: the dashboard logs an error for a file that is missing
LAPSE = 15.0  # seconds of silence after which the driver counts as gone


class Frame(NamedTuple):
    kind: bytes
    number: int
    payload: bytes


class Lapse(Exception):
    """Nothing has come from the driver for too long."""


class Link:
    """Writes frames to pages in a new directory, and reads them from the uploads that take returns.

    take(n) removes the upload with that number from the store, or returns None if it is not there.
    """

    def __init__(self, directory: Path, take: Callable[[int], bytes | None]) -> None:
        self._directory = directory
        self._outbox: deque[bytes] = deque()
        self._written = self._read = 0  # pages
        self._take = take
        self._inbox: deque[Frame] = deque()
        self._uploads = 0
        self._heard = time.monotonic()
        self._closed = False
        directory.mkdir()
        self._write(0, PLACEHOLDER)

    def close(self) -> None:
        self._closed = True
        shutil.rmtree(self._directory, ignore_errors=True)

    def send(self, kind: bytes, number: int = 0, payload: bytes = b"") -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(HEADER.pack(kind, number, len(payload)) + payload)

    def _flush(self) -> None:
        """Writes pages. Each costs the driver a request, so frames gather while it is behind."""
        while self._outbox and self._written - self._read < UNREAD_PAGES and not self._closed:
            page = bytearray()
            while self._outbox and len(page) < PAGE_SIZE:
                page += self._outbox.popleft()
            self._write(self._written + 1, PLACEHOLDER)
            self._write(self._written, bytes(page) + HEADER.pack(TURN, self._written, 0))
            self._written += 1

    def _write(self, number: int, page: bytes) -> None:
        draft = self._directory / "draft"
        try:
            draft.write_bytes(page)
            draft.replace(self._directory / str(number))
        except OSError as error:  # asyncio would only log any other exception.
            sys.exit(f"cannot write to {self._directory}: {error.strerror}")

    async def receive(self) -> Frame:
        """Returns the next frame that is not the link's own business, or raises Lapse."""
        while True:
            while not self._inbox:
                await self._fetch()
            frame = self._inbox.popleft()
            if frame.kind == TURN:
                (self._directory / str(frame.number)).unlink(missing_ok=True)
                self._read += 1
                self._flush()
            elif frame.kind != BEAT:
                return frame

    async def _fetch(self) -> None:
        await asyncio.sleep(0)  # Let the streams work between uploads.
        while (upload := self._take(self._uploads)) is None:
            # The store has to be polled: often during an exchange, and seldom when idle.
            silence = time.monotonic() - self._heard
            if silence > LAPSE:
                await asyncio.sleep(0.25)
                raise Lapse(f"the job heard nothing from its driver for {LAPSE:.0f} s")
            await asyncio.sleep(min(0.001 + silence / 20, 0.02))
        self._uploads += 1
        self._heard = time.monotonic()
        end = 0
        while end < len(upload):
            kind, number, size = HEADER.unpack_from(upload, end)
            start = end + HEADER.size
            end = start + size
            self._inbox.append(Frame(kind, number, upload[start:end]))
