"""The transport over TCP, for ranks that share no process group, GPU library or release of torch.

Of two ranks the higher dials, and opens with its number and an HMAC of both numbers under the
session's secret. A rank listens only until its peers have come, and takes each of them once.
"""

import contextlib
import hmac
import os
import selectors
import socket
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lockstep._weightsync.transport import Messages, Transport, name_ranks

_RANK_BYTES = 4
_GREETING_BYTES = _RANK_BYTES + 32
_SPARE_CALLERS = 64
"""How many callers that have not greeted may wait, beside the peers that are expected."""

_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
KEEPALIVE_SECONDS = 30
"""How long those settings let a peer's machine be silent. It answers for a stopped process too."""

_instances: "weakref.WeakSet[Sockets]" = weakref.WeakSet()


class Sockets(Transport):
    """Any connection that closes fails the exchange, so one failure soon reaches every rank.

    Args:
        host: Where to listen. By default it is the address from which this rank reached rank 0.
    """

    def __init__(self, rank: int, size: int, secret: str, timeout: float, host: str = "") -> None:
        self.rank, self.size = rank, size
        self._secret, self._timeout, self._host = secret, timeout, host
        self._peers: dict[int, socket.socket] = {}
        self._listener: socket.socket | None = None
        self._alarm, self._bell = socket.socketpair()
        self._opened = [self._alarm, self._bell]
        self.close = weakref.finalize(self, _close, self._opened)
        _instances.add(self)

    def listen(self) -> tuple[str, int]:
        host = self._host or self._peers[0].getsockname()[0]
        family = socket.getaddrinfo(host, 0)[0][0]
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._opened.append(self._listener)
        return host, self._listener.getsockname()[1]

    def connect(self, addresses: Mapping[int, Any]) -> None:
        new = addresses.keys() - self._peers.keys()
        for peer in sorted(peer for peer in new if peer < self.rank):
            host, port = addresses[peer]
            try:
                connection = socket.create_connection((host, port), self._timeout)
            except OSError as error:
                raise UnreachableError(f"cannot connect to {host} port {port}: {error}") from None
            connection.sendall(self._greeting(self.rank, peer))
            self._keep(peer, connection)
        if self._listener:
            with self._listener as listener:
                self._accept(listener, {peer for peer in new if peer > self.rank})
            self._listener = None

    def _greeting(self, caller: int, callee: int) -> bytes:
        proof = hmac.digest(self._secret.encode(), f"{caller} to {callee}".encode(), "sha256")
        return caller.to_bytes(_RANK_BYTES, "big") + proof

    def _keep(self, peer: int, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        connection.setblocking(False)
        self._peers[peer] = connection
        self._opened.append(connection)

    def _accept(self, listener: socket.socket, expected: set[int]) -> None:
        deadline = time.monotonic() + self._timeout
        callers: dict[socket.socket, bytes] = {}  # the oldest first, with what each has said
        try:
            while expected:
                if len(callers) > len(expected) + _SPARE_CALLERS:
                    callers.pop(oldest := next(iter(callers)))
                    oldest.close()
                for ready in self._wait([listener, *callers], [], deadline, expected):
                    if ready is listener:
                        with contextlib.suppress(OSError):
                            callers[listener.accept()[0]] = b""
                        continue
                    more = b""
                    with contextlib.suppress(OSError):
                        more = ready.recv(_GREETING_BYTES - len(callers[ready]))
                    callers[ready] += more
                    if not more or len(callers[ready]) == _GREETING_BYTES:
                        self._admit(ready, callers.pop(ready), expected)
        finally:
            for caller in callers:
                caller.close()

    def _admit(self, caller: socket.socket, said: bytes, expected: set[int]) -> None:
        peer = int.from_bytes(said[:_RANK_BYTES], "big")
        if peer in expected and hmac.compare_digest(said, self._greeting(peer, self.rank)):
            expected.remove(peer)
            self._keep(peer, caller)
        else:
            caller.close()

    def exchange(self, sends: Messages, receives: Messages) -> None:
        deadline = time.monotonic() + self._timeout
        going, coming = self._queues(sends), self._queues(receives)
        while going or coming:
            progress = [self._advance(going, "send"), self._advance(coming, "recv_into")]
            if not any(progress):
                readers, writers = ([self._peers[peer] for peer in q] for q in (coming, going))
                self._wait(readers, writers, deadline, [*going, *coming])

    def _queues(self, messages: Messages) -> dict[int, deque[memoryview]]:
        queues: dict[int, deque[memoryview]] = defaultdict(deque)
        for peer, buffer in messages:
            if len(buffer):
                queues[peer].append(buffer.numpy().data)
        return queues

    def _advance(self, queues: dict[int, deque[memoryview]], method: str) -> bool:
        """Move what can move without waiting, and return whether anything did."""
        moved = False
        for peer, queue in list(queues.items()):
            try:
                count = getattr(self._peers[peer], method)(queue[0])
            except BlockingIOError:
                continue
            except OSError:
                count = 0
            if count == 0:
                raise self._lost(peer)
            moved, rest = True, queue.popleft()[count:]
            if len(rest):
                queue.appendleft(rest)
            elif not queue:
                del queues[peer]
        return moved

    def _wait(
        self,
        readers: list[socket.socket],
        writers: list[socket.socket],
        deadline: float,
        awaited: Iterable[int],
    ) -> list[socket.socket]:
        """Return the sockets that are ready, once some are.

        It also watches rank 0, or on rank 0 all others, in case they hang up.
        """
        watched = {c: peer for peer, c in self._peers.items() if 0 in (peer, self.rank)}
        while (left := deadline - time.monotonic()) > 0:
            events = dict.fromkeys([*watched, *readers, self._alarm], selectors.EVENT_READ)
            for writer in writers:
                events[writer] = events.get(writer, 0) | selectors.EVENT_WRITE
            with selectors.PollSelector() as selector:
                for connection, mask in events.items():
                    selector.register(connection, mask, connection)
                selected = selector.select(left)
            ready = []
            for key, mask in selected:
                if key.data is self._alarm:
                    raise ConnectionError("the transfer was called off")
                if key.data in readers or mask & selectors.EVENT_WRITE:
                    ready.append(key.data)
                elif _has_closed(key.data):
                    raise self._lost(watched[key.data])
                else:  # it has sent ahead
                    del watched[key.data]
            if ready:
                return ready
        raise ConnectionError(
            f"rank {self.rank} waited {self._timeout:g} s for {name_ranks(awaited)}"
        )

    def _lost(self, peer: int) -> ConnectionError:
        return ConnectionError(f"rank {self.rank} lost its connection to rank {peer}")

    @property
    def intact(self) -> bool:
        """Whether, as far as this machine has heard, all its peers are still there."""
        return bool(self._peers) and not any(map(_has_closed, self._peers.values()))

    def call_off(self) -> None:
        """Fail the wait in progress, or the next. Any thread may call it, even after ``close``."""
        with contextlib.suppress(OSError):
            self._bell.send(b"!")

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


class UnreachableError(ConnectionError):
    """A peer's address cannot be dialled from here."""


def _has_closed(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return False
    except OSError:
        return True


def _close(sockets: list[socket.socket]) -> None:
    for each in sockets:
        with contextlib.suppress(OSError):  # Unlike closing, this wakes a thread that is waiting.
            each.shutdown(socket.SHUT_RDWR)
        each.close()


def _close_inherited() -> None:
    """A forked child, such as a DataLoader worker, must not keep a dead parent's sockets open."""
    for instance in _instances:
        for each in instance._opened:
            each.close()


os.register_at_fork(after_in_child=_close_inherited)
