"""What the first trainer rank asks of the servers, at each stage of a sync."""

import contextlib
import ipaddress
import secrets
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from lockstep._weightsync.transport import name_ranks
from lockstep._weightsync.vllm import PROTOCOL, logprobs
from lockstep._weightsync.vllm.http import Calls, RefusedError, Server, ServerError

Result = TypeVar("Result")

_PAUSE = "/pause?mode=keep&clear_cache=true"
_HOW_TO_REACH = "give as address= where the server can reach rank 0"
_HOW_TO_SERVE = (
    """install Lockstep beside vLLM, and pass --weight-transfer-config '{"backend": "lockstep"}'"""
)


class _Served(NamedTuple):
    model: str
    workers: int


class Fleet:
    """The servers of one session.

    Attributes:
        failures: By URL, what has gone wrong with a server.
        scorings: By rank, what each worker has said of how it scores tokens.
    """

    def __init__(self, urls: Sequence[str], api_key: str | None, timeout: float) -> None:
        self.secret, self._timeout = secrets.token_hex(32), timeout
        self.failures: dict[str, str] = {}
        self.scorings: list[Any] = []
        self._served = self._ask([Server(url, api_key, timeout) for url in urls], _survey)
        self._ranks: dict[Server, range] = {}
        self._first_run = True
        first_urls: dict[Any, str] = {}
        for server in self._served:
            if (first := first_urls.setdefault(server.identity, server.url)) != server.url:
                raise ValueError(f"{first} and {server.url} are one server\nhint: list it once")

    def _ask(
        self, servers: Iterable[Server], function: Callable[[Server], Result]
    ) -> dict[Server, Result]:
        return self.hear(Calls(servers, function), self._timeout)

    def hear(self, calls: Calls[Result], patience: float) -> dict[Server, Result]:
        results, failures = calls.finish(patience)
        self.failures |= failures
        return results

    @property
    def workers(self) -> int:
        return sum(served.workers for served in self._served.values())

    def own_address(self, other_machines: bool) -> str:
        """Return where the servers, and the trainer's other machines, can reach this rank."""
        addresses = [server.reached_from for server in self._served]
        outer = [each for each in addresses if not ipaddress.ip_address(each).is_loopback]
        return outer[0] if outer else socket.gethostname() if other_machines else addresses[0]

    def invite(self, first_rank: int, on_failure: Callable[[], None], **terms: Any) -> Calls[None]:
        """Have the workers join the session, as the ranks from the one given."""
        for server, served in self._served.items():
            self._ranks[server] = range(first_rank, first_rank := first_rank + served.workers)
        terms |= {"protocol": PROTOCOL, "secret": self.secret, "ranks": first_rank}

        def join(server: Server) -> None:
            invitation = terms | {"url": server.url, "first_rank": self._ranks[server].start}
            try:
                server.post("/init_weight_transfer_engine", {"init_info": invitation}, patient=True)
            except RefusedError as error:
                hint = _HOW_TO_REACH if "cannot connect" in str(error) else _HOW_TO_SERVE
                raise ServerError(f"{error}\nhint: {hint}") from None

        return Calls(self._served, join, on_failure)

    def legend(self) -> str:
        return "; ".join(f"{s.url} has {name_ranks(ranks)}" for s, ranks in self._ranks.items())

    def pause(self) -> None:
        """Requests in flight are kept, and are computed again with the new weights."""

        def pause(server: Server) -> None:
            server.post(_PAUSE)
            try:
                server.post("/start_weight_update")
            except RefusedError:
                # A session that broke off has left its update open, and this one takes it over.
                if not self._first_run:
                    raise

        self._ask(self._served, pause)

    def update(self, verify: bool, on_failure: Callable[[], None]) -> Calls[Any]:
        body = {"update_info": {"secret": self.secret, "verify": verify}}
        return Calls(
            self._served, lambda s: s.post("/update_weights", body, patient=True), on_failure
        )

    def resume(self, version: str) -> dict[str, str]:
        def resume(server: Server) -> None:
            server.post("/finish_weight_update", {"weight_version": version})
            if not server.post("/reset_prefix_cache?reset_running_requests=true")["success"]:
                raise ServerError("could not clear its prefix cache")
            server.post("/resume")

        self._ask(self._sound(), resume)
        self._first_run = False
        return self.failures

    def compare(self, expected: logprobs.Expected) -> dict[str, str]:
        """Pause the servers that compute something else, and say by URL how they differ."""

        def compare(server: Server) -> str | None:
            scoring = logprobs.Scoring(*self.scorings[self._ranks[server].start])
            fault = logprobs.disagreement(server, self._served[server].model, scoring, expected)
            if fault:
                with contextlib.suppress(ServerError):
                    server.post(_PAUSE)
            return fault

        return {s.url: fault for s, fault in self._ask(self._sound(), compare).items() if fault}

    def _sound(self) -> list[Server]:
        return [server for server in self._served if server.url not in self.failures]


def _survey(server: Server) -> _Served:
    try:
        model = server.get("/v1/models")["data"][0]["id"]
        return _Served(model, int(server.get("/get_world_size")["world_size"]))
    except (LookupError, TypeError, ValueError):
        raise ServerError("does not answer as vLLM does") from None
