"""Locks each server to one trainer, for as long as that trainer lives.

A lock is an idle TCP connection from each of a server's workers to the trainer's first rank. The
workers refuse other trainers while it is open. The kernel closes it when the trainer's process
ends, and TCP's keepalive closes it when the trainer's machine has gone. A lock does not use the
session's connections, because those are closed after every failure.

A worker sends one message over the connection. An empty message grants the lock, and any other
says why not: ``held_by`` names the other trainer, and ``asleep`` means that the weights are asleep.
"""

import gc
import os
import secrets
import socket
import time
from collections.abc import Collection
from typing import Any

from lockstep._weightsync.coordinator import receive_json
from lockstep._weightsync.transport.sockets import KEEPALIVE_SECONDS, SocketTransport
from lockstep._weightsync.vllm import PROTOCOL
from lockstep._weightsync.vllm.client import RefusedError, Server, ServerError

_EXIT_SECONDS = 1.0
"""How long a trainer that is just exiting is given to close its connections."""

_PROCESS_SECRET = secrets.token_hex(16)


class HeldByThisProcessError(ServerError):
    """Another WeightSync of this process has the lock."""


class ServerLocks:
    """A trainer's locks, which its first rank keeps.

    Args:
        source: What the trainer sends. Two WeightSyncs that send the same object are one trainer.
    """

    def __init__(self, source: object, timeout: float) -> None:
        self._token = f"{_PROCESS_SECRET} {os.getpid()} {id(source)}"
        self._name = f"process {os.getpid()} on {socket.gethostname()}"
        self._timeout = timeout
        self._connections: dict[str, SocketTransport] = {}

    def acquire(self, server: Server, workers: int, own_address: str) -> None:
        """Lock a server, or renew this trainer's lock. A server whose weights sleep refuses."""
        refusal = self._try_to_acquire(server, workers, own_address)
        if "held_by" in refusal:  # The holder may be about to let go.
            if refusal["held_by"] == self._name:
                gc.collect()  # An old WeightSync may live on only in a traceback's reference cycle.
            else:
                time.sleep(_EXIT_SECONDS)
            refusal = self._try_to_acquire(server, workers, own_address)
        if refusal:
            raise self._error_for(refusal)

    def _try_to_acquire(self, server: Server, workers: int, own_address: str) -> dict[str, Any]:
        """Return the first refusal of a worker, or an empty dict if all grant the lock."""
        secret, ranks = secrets.token_hex(32), range(1, 1 + workers)
        transport = SocketTransport(0, 1 + workers, secret, self._timeout, own_address)
        with transport.guard():
            fields = {"address": transport.listen(), "secret": secret, "timeout": self._timeout}
            try:
                self.ask_to_connect(server, fields | {"first_rank": 1, "ranks": transport.size})
            except RefusedError as error:
                hint = (
                    "install Lockstep beside vLLM, and pass --weight-transfer-config "
                    """'{"backend": "lockstep"}'; if the server cannot reach rank 0 at """
                    f"{own_address}, give another address as address="
                )
                raise ServerError(error.problem, error.hint or hint) from None
            try:  # The workers have connected and answered by now, and wait to be accepted.
                transport.connect(dict.fromkeys(ranks))
                refusal: dict[str, Any] = next(filter(None, receive_json(transport, ranks)), {})
            except ConnectionError as error:
                raise ServerError(f"has workers that did not connect: {error}") from None
        if refusal:
            transport.close()
        else:
            self._connections[server.url] = (
                transport  # The old connections close with their object.
            )
        return refusal

    def _error_for(self, refusal: dict[str, Any]) -> ServerError:
        if "held_by" not in refusal:
            return ServerError(
                "cannot be synced while its weights are asleep",
                hint="wake them first, with /wake_up?tags=weights",
            )
        if refusal["held_by"] == self._name:
            return HeldByThisProcessError(
                "is held by another WeightSync of this process, which sends other weights",
                hint="call release() on that WeightSync, or delete it",
            )
        return ServerError(
            f"is held by another trainer, {refusal['held_by']}",
            hint="give each trainer its own servers, or stop the other trainer; if its machine has "
            f"died, the server is free after {KEEPALIVE_SECONDS} s",
        )

    def ask_to_connect(self, server: Server, fields: dict[str, Any], deadline: bool = True) -> None:
        """Send the workers a ``ConnectRequest`` with these fields, and this trainer's identity."""
        fields = fields | {"protocol": PROTOCOL, "url": server.url}
        fields |= {"trainer_token": self._token, "trainer_name": self._name}
        server.post("/init_weight_transfer_engine", {"init_info": fields}, deadline=deadline)

    def release(self, keep: Collection[str] = ()) -> None:
        """Unlock all servers except those with these URLs."""
        for url in [url for url in list(self._connections) if url not in keep]:
            self._connections.pop(url).close()
