"""Keeps each server for one trainer, for as long as that trainer lives.

A claim is an idle connection from each of a server's workers to the trainer's first rank. The
workers refuse other trainers while it is open. The kernel closes it when the trainer's process
ends, and TCP's keepalive does when the trainer's machine has gone. It is separate from a session's
connections, which are closed after every failure.
"""

import gc
import os
import secrets
import socket
import time
from collections.abc import Collection
from typing import Any

from lockstep._weightsync.transport.sockets import KEEPALIVE_SECONDS, Sockets
from lockstep._weightsync.vllm import ASLEEP, HELD_BY, PROTOCOL
from lockstep._weightsync.vllm.http import RefusedError, Server, ServerError

HELD_HERE = (
    "is held by another WeightSync of this process, which sends other weights\n"
    "hint: call release() on that WeightSync, or delete it"
)
_HELD_ELSEWHERE = (
    "hint: give each trainer its own servers, or stop the other trainer; if its machine has died, "
    f"the server is free after {KEEPALIVE_SECONDS} s"
)
_HOW_TO_REACH = "hint: give as address= where the server can reach rank 0"
_HOW_TO_SERVE = (
    "hint: install Lockstep beside vLLM, and pass --weight-transfer-config "
    """'{"backend": "lockstep"}'"""
)

_EXIT_SECONDS = 1.0
"""How long a trainer that is just exiting is given to close its connections."""

_PROCESS_SECRET = secrets.token_hex(16)


class Claims:
    """A trainer's claims, which its first rank keeps.

    Args:
        source: What the trainer sends. Two WeightSyncs that send the same object are one trainer.
    """

    def __init__(self, source: object, timeout: float) -> None:
        self._token = f"{_PROCESS_SECRET} {os.getpid()} {id(source)}"
        self._name = f"process {os.getpid()} on {socket.gethostname()}"
        self._timeout = timeout
        self._connections: dict[str, Sockets] = {}

    def renew(self, server: Server, workers: int, host: str) -> None:
        """Claim a server, whether or not this trainer holds it. A server that is asleep refuses."""
        for last_try in False, True:
            try:
                self._claim(server, workers, host)
                return
            except RefusedError as error:
                holder = str(error).partition(HELD_BY)[2].partition(";")[0]
                if not holder:
                    raise ServerError(_with_hint(error)) from None
            here = holder == self._name
            if last_try:
                raise ServerError(
                    HELD_HERE
                    if here
                    else f"is held by another trainer, {holder}\n{_HELD_ELSEWHERE}"
                )
            if here:
                gc.collect()  # A WeightSync that a traceback refers to may be garbage by now.
            else:
                time.sleep(_EXIT_SECONDS)

    def _claim(self, server: Server, workers: int, host: str) -> None:
        secret = secrets.token_hex(32)
        sockets = Sockets(0, 1 + workers, secret, self._timeout, host)
        with sockets.guard():
            terms = {"address": sockets.listen(), "secret": secret, "timeout": self._timeout}
            self.call(server, terms | {"first_rank": 1, "ranks": sockets.size})
            try:  # The workers have dialled by now, and wait in the listener's backlog.
                sockets.connect(dict.fromkeys(range(1, sockets.size)))
            except ConnectionError as error:
                raise ServerError(f"has workers that did not connect: {error}") from None
        self._connections[server.url] = sockets  # The old connections close with their object.

    def call(self, server: Server, terms: dict[str, Any], patient: bool = False) -> None:
        """Send an invitation to a server's workers, in this trainer's name."""
        terms = terms | {"protocol": PROTOCOL, "url": server.url}
        terms |= {"trainer_token": self._token, "trainer_name": self._name}
        server.post("/init_weight_transfer_engine", {"init_info": terms}, patient=patient)

    def release(self, keep: Collection[str] = ()) -> None:
        for url in [url for url in list(self._connections) if url not in keep]:
            self._connections.pop(url).close()


def _with_hint(error: RefusedError) -> str:
    """Add the likely fix to a server's refusal."""
    if ASLEEP in (text := str(error)):
        return f"{ASLEEP}\nhint: wake them first, with /wake_up?tags=weights"
    if "\nhint: " in text:
        return text
    return f"{text}\n{_HOW_TO_REACH if 'cannot connect' in text else _HOW_TO_SERVE}"
