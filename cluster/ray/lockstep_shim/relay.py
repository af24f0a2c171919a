"""The shim's end of the tunnel, which ../tunnel.go describes."""

import asyncio
import json
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

from .link import CLOSE, CREDIT, DATA, OPEN, Lapse, Link

WINDOW = 256
CHUNK_SIZE = 32 << 10

T = TypeVar("T")


async def race(*runners: Coroutine[Any, Any, T]) -> T:
    """Returns or raises as the first runner to finish does, and cancels the others."""
    tasks = [asyncio.create_task(runner) for runner in runners]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()


async def relay(link: Link, agents: list[tuple[str, int]]) -> NoReturn:
    """Carries streams to the agents at the given addresses and ports, and nowhere else."""
    streams: dict[int, Stream] = {}
    while True:
        try:
            kind, number, payload = await link.receive()
        except Lapse as lapse:
            # This ends the agents behind the tunnel. A driver that needs none is always silent.
            while streams:
                streams.popitem()[1].abort(str(lapse))
            continue
        if kind == OPEN:
            index, port = json.loads(payload)
            if 0 <= index < len(agents) and port == agents[index][1]:
                streams[number] = Stream(link, number, *agents[index])
            else:
                link.send(CLOSE, number, f"no agent of this job listens on port {port}".encode())
        elif stream := streams.get(number):
            if kind == DATA:
                stream.inbox.put_nowait(payload)
            elif kind == CREDIT:
                stream.credit.release()
            elif kind == CLOSE:
                streams.pop(number).inbox.put_nowait(None)


class Stream:
    """One connection to an agent."""

    def __init__(self, link: Link, number: int, address: str, port: int) -> None:
        self.inbox: asyncio.Queue[bytes | None] = asyncio.Queue()  # None is the end.
        self.credit = asyncio.Semaphore(WINDOW)
        self._link = link
        self._number = number
        self._task = asyncio.create_task(self._carry(address, port))

    def abort(self, reason: str) -> None:
        self._task.cancel()
        self._link.send(CLOSE, self._number, reason.encode())

    async def _carry(self, address: str, port: int) -> None:
        reason = ""
        try:
            reader, writer = await asyncio.open_connection(address, port)
            try:
                self._link.send(OPEN, self._number)
                await race(self._push(reader), self._pull(writer))
            finally:
                writer.close()
        except OSError as error:
            reason = str(error)
        self._link.send(CLOSE, self._number, reason.encode())

    async def _push(self, reader: asyncio.StreamReader) -> None:
        while chunk := await reader.read(CHUNK_SIZE):
            await self.credit.acquire()
            self._link.send(DATA, self._number, chunk)

    async def _pull(self, writer: asyncio.StreamWriter) -> None:
        while (chunk := await self.inbox.get()) is not None:
            writer.write(chunk)
            await writer.drain()
            self._link.send(CREDIT, self._number)
