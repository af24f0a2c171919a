"""The transport over TCP, for ranks that share no process group, GPU library or release of torch.

In each pair of ranks, the higher rank connects to the lower. It starts with a handshake: its own
number, and an HMAC of both numbers under the session's secret. A rank listens only until all its
peers have connected, and accepts each peer once.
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

from lockstep._weightsync.transport import Buffers, Transport, name_ranks

_RANK_BYTES = 4
_HANDSHAKE_BYTES = _RANK_BYTES + 32
_MAX_UNKNOWN_CLIENTS = 64
"""How many connections may wait without a handshake, beyond the number of expected peers."""

_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
KEEPALIVE_SECONDS = 30
"""How long a peer's machine may be silent under those settings before the connection fails. The
kernel answers keepalive probes even for a process that is stopped."""

_instances: "weakref.WeakSet[SocketTransport]" = weakref.WeakSet()


class SocketTransport(Transport):
    """An exchange fails when a connection closes, so one failure soon reaches every rank.

    Args:
        host: The address to listen on. By default, the one from which this rank reached rank 0.
    """

    def __init__(self, rank: int, size: int, secret: str, timeout: float, host: str = "") -> None:
        self.rank, self.size = rank, size
        self._secret, self._timeout, self._host = secret, timeout, host
        self._peers: dict[int, socket.socket] = {}
        self._listener: socket.socket | None = None
        # Every wait also watches this pair of sockets, so that another thread can end the wait.
        self._cancel_reader, self._cancel_writer = socket.socketpair()
        self._opened = [self._cancel_reader, self._cancel_writer]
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
            connection.sendall(self._handshake(self.rank, peer))
            self._add_peer(peer, connection)
        if self._listener:
            with self._listener as listener:
                self._accept(listener, {peer for peer in new if peer > self.rank})
            self._listener = None

    def _handshake(self, client: int, server: int) -> bytes:
        signature = hmac.digest(self._secret.encode(), f"{client} to {server}".encode(), "sha256")
        return client.to_bytes(_RANK_BYTES, "big") + signature

    def _add_peer(self, peer: int, connection: socket.socket) -> None:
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
        pending: dict[socket.socket, bytes] = {}  # The bytes of each unfinished handshake.
        try:
            while expected:
                if len(pending) > len(expected) + _MAX_UNKNOWN_CLIENTS:
                    pending.pop(oldest := next(iter(pending)))
                    oldest.close()
                for ready in self._wait([listener, *pending], [], deadline, expected):
                    if ready is listener:
                        with contextlib.suppress(OSError):
                            pending[listener.accept()[0]] = b""
                        continue
                    more = b""
                    with contextlib.suppress(OSError):
                        more = ready.recv(_HANDSHAKE_BYTES - len(pending[ready]))
                    pending[ready] += more
                    if not more or len(pending[ready]) == _HANDSHAKE_BYTES:
                        self._authenticate(ready, pending.pop(ready), expected)
        finally:
            for client in pending:
                client.close()

    def _authenticate(self, client: socket.socket, handshake: bytes, expected: set[int]) -> None:
        peer = int.from_bytes(handshake[:_RANK_BYTES], "big")
        if peer in expected and hmac.compare_digest(handshake, self._handshake(peer, self.rank)):
            expected.remove(peer)
            self._add_peer(peer, client)
        else:
            client.close()

    def exchange(self, sends: Buffers, receives: Buffers) -> None:
        deadline = time.monotonic() + self._timeout
        outgoing, incoming = self._queues(sends), self._queues(receives)
        while outgoing or incoming:
            progress = [self._advance(outgoing, "send"), self._advance(incoming, "recv_into")]
            if not any(progress):
                readers, writers = ([self._peers[peer] for peer in q] for q in (incoming, outgoing))
                self._wait(readers, writers, deadline, [*outgoing, *incoming])

    def _queues(self, buffers: Buffers) -> dict[int, deque[memoryview]]:
        queues: dict[int, deque[memoryview]] = defaultdict(deque)
        for peer, buffer in buffers:
            if len(buffer):
                queues[peer].append(buffer.numpy().data)
        return queues

    def _advance(self, queues: dict[int, deque[memoryview]], method: str) -> bool:
        """Send or receive what is possible without waiting, and return whether any byte moved."""
        moved = False
        for peer, queue in list(queues.items()):
            try:
                count = getattr(self._peers[peer], method)(queue[0])
            except BlockingIOError:
                continue
            except OSError:
                count = 0
            if count == 0:
                raise self._lost_connection(peer)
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
        """Wait until some sockets are ready, and return those.

        The wait also fails if a connection to or from rank 0 closes. That is how a failure reaches
        the ranks that were not exchanging with the failed rank.
        """
        watched = {c: peer for peer, c in self._peers.items() if 0 in (peer, self.rank)}
        while (left := deadline - time.monotonic()) > 0:
            events = dict.fromkeys([*watched, *readers, self._cancel_reader], selectors.EVENT_READ)
            for writer in writers:
                events[writer] = events.get(writer, 0) | selectors.EVENT_WRITE
            with selectors.PollSelector() as selector:
                for connection, mask in events.items():
                    selector.register(connection, mask, connection)
                selected = selector.select(left)
            ready = []
            for key, mask in selected:
                if key.data is self._cancel_reader:
                    raise ConnectionError("the transfer was cancelled")
                if key.data in readers or mask & selectors.EVENT_WRITE:
                    ready.append(key.data)
                elif _has_closed(key.data):
                    raise self._lost_connection(watched[key.data])
                else:  # The peer has sent data for a later exchange, so it was alive.
                    del watched[key.data]
            if ready:
                return ready
        raise ConnectionError(
            f"rank {self.rank} waited {self._timeout:g} s for {name_ranks(awaited)}"
        )

    def _lost_connection(self, peer: int) -> ConnectionError:
        return ConnectionError(f"rank {self.rank} lost its connection to rank {peer}")

    @property
    def intact(self) -> bool:
        """Whether this rank has peers, and no connection to them is known to have closed."""
        return bool(self._peers) and not any(map(_has_closed, self._peers.values()))

    def cancel(self) -> None:
        """Make the current or next wait fail. Any thread may call this, even after ``close``."""
        with contextlib.suppress(OSError):
            self._cancel_writer.send(b"!")

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


class UnreachableError(ConnectionError):
    """This machine cannot connect to a peer's address."""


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
