"""The requests that the trainer's first rank makes to all servers, in each stage of a sync."""

import contextlib
import ipaddress
import secrets
import socket
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from lockstep._weightsync.transport import name_ranks
from lockstep._weightsync.vllm import logprobs
from lockstep._weightsync.vllm.client import (
    ParallelCalls,
    RefusedError,
    Server,
    ServerError,
    ServerRoute,
)
from lockstep._weightsync.vllm.locks import ServerLocks

Result = TypeVar("Result")

_PAUSE = "/pause?mode=keep&clear_cache=true"
_RESUME = "/wake_up?tags=scheduling"
"""Unlike /resume, this leaves a server paused while any of its memory is asleep. Such a server
resumes by itself when the rest is woken."""


class _ServerInfo(NamedTuple):
    model: str
    workers: int
    route: ServerRoute


class ServerGroup:
    """The servers of one session. A stage records a server's failure, and does not raise it.

    Attributes:
        secret: What a worker must know to join the session.
        errors: The error of each server that has failed.
        scorings: For each rank of the session, how that worker scores tokens.
        logprobs_checked: Whether every server has given the trainer's log-probabilities.
    """

    def __init__(self, urls: Sequence[str], api_key: str | None, timeout: float) -> None:
        self.secret, self._timeout = secrets.token_hex(32), timeout
        self.errors: dict[Server, ServerError] = {}
        self.scorings: list[Any] = []
        self.logprobs_checked = False
        self._info = self._call_all([Server(url, api_key, timeout) for url in urls], _ask_for_info)
        self._ranks: dict[Server, range] = {}
        self._is_first_run = True
        self._asleep: list[Server] = []  # Their KV cache was asleep at the end of the last run.
        self._deferred_checks: ParallelCalls[str | None] | None = None
        first_urls: dict[Hashable, str] = {}
        for server, info in self._info.items():
            if (first := first_urls.setdefault(info.route.identity, server.url)) != server.url:
                raise ValueError(f"{first} and {server.url} are one server\nhint: list it once")

    @property
    def failures(self) -> dict[str, str]:
        """The errors as text, by URL, which can be sent to the trainer's other ranks."""
        return {server.url: str(error) for server, error in self.errors.items()}

    @property
    def workers(self) -> int:
        return sum(info.workers for info in self._info.values())

    def _call_all(
        self, servers: Iterable[Server], function: Callable[[Server], Result]
    ) -> dict[Server, Result]:
        return self.wait_for(ParallelCalls(servers, function), self._timeout)

    def wait_for(self, calls: ParallelCalls[Result], seconds: float) -> dict[Server, Result]:
        """Return the results of the calls that succeed in time, and record the others' errors."""
        results, errors = calls.wait(seconds)
        self.errors |= errors
        for server in errors:
            server.abandon()  # A stuck call could otherwise wake up and make its next request.
        return results

    def own_address(self, trainer_has_other_machines: bool) -> str:
        """Return an address at which the servers and the trainer's other ranks reach this rank."""
        addresses = [info.route.own_address for info in self._info.values()]
        for address in addresses:
            if not ipaddress.ip_address(address).is_loopback:
                return address
        return socket.gethostname() if trainer_has_other_machines else addresses[0]

    def lock(self, locks: ServerLocks, own_address: str) -> None:
        self._call_all(self._info, lambda s: locks.acquire(s, self._info[s].workers, own_address))

    def start_joining(
        self, locks: ServerLocks, first_rank: int, on_failure: Callable[[], None], **fields: Any
    ) -> ParallelCalls[None]:
        """Ask the workers to join the session, as the ranks from ``first_rank`` on."""
        for server, info in self._info.items():
            self._ranks[server] = range(first_rank, first_rank := first_rank + info.workers)
        fields |= {"secret": self.secret, "ranks": first_rank}

        def join(server: Server) -> None:
            own_fields = fields | {"first_rank": self._ranks[server].start}
            locks.ask_to_connect(server, own_fields, deadline=False)

        return ParallelCalls(self._info, join, on_failure)

    def rank_legend(self) -> str:
        """Say which ranks of the session belong to which server."""
        return "; ".join(f"{s.url} has {name_ranks(ranks)}" for s, ranks in self._ranks.items())

    def pause(self) -> None:
        """Pause the servers. They keep their requests, and recompute them with the new weights."""

        def pause(server: Server) -> None:
            server.post(_PAUSE)
            try:
                server.post("/start_weight_update")
            except RefusedError:
                # An earlier session may have left its update open. This session continues it.
                if not self._is_first_run:
                    raise

        self._call_all(self._info, pause)

    def start_receiving(self, verify: bool, on_failure: Callable[[], None]) -> ParallelCalls[Any]:
        """Ask the workers to take part in one run of the session."""
        body = {"update_info": {"secret": self.secret, "verify": verify}}
        return ParallelCalls(
            self._info, lambda s: s.post("/update_weights", body, deadline=False), on_failure
        )

    def resume(self, version: str) -> None:
        """Set the servers' version, clear their prefix caches, and let them serve again."""

        def resume(server: Server) -> bool:
            server.post("/finish_weight_update", {"weight_version": version})
            if not server.post("/reset_prefix_cache?reset_running_requests=true")["success"]:
                raise ServerError("could not clear its prefix cache")
            return bool(server.post(_RESUME)["status"] == "awake")

        is_awake = self._call_all(self._healthy(), resume)
        self._asleep = [server for server, awake in is_awake.items() if not awake]
        self._is_first_run = False

    def check_logprobs(self, expected: logprobs.Expected) -> dict[str, str]:
        """Pause each server whose log-probabilities differ, and return the differences by URL.

        A server whose KV cache is asleep answers once it is woken: see ``deferred_differences``.
        """

        def check(server: Server) -> str | None:
            scoring = logprobs.Scoring(*self.scorings[self._ranks[server].start])
            model, is_awake = self._info[server].model, server not in self._asleep
            difference = logprobs.compare(server, model, scoring, expected, deadline=is_awake)
            if difference and is_awake:
                with contextlib.suppress(ServerError):
                    server.post(_PAUSE)
            return difference

        self._deferred_checks = ParallelCalls(self._asleep, check) if self._asleep else None
        awake = [server for server in self._healthy() if server not in self._asleep]
        differences = _by_url(self._call_all(awake, check))
        self.logprobs_checked = not differences
        return differences

    def deferred_differences(self) -> dict[str, str]:
        """Return the differences of the servers that were asleep at the last check.

        If one of those servers has not answered yet, the next run checks all servers again.
        """
        calls, self._deferred_checks = self._deferred_checks, None
        if calls is None:
            return {}
        answers, unanswered = calls.wait(0)
        differences = _by_url(answers)
        self.logprobs_checked &= not (differences or unanswered)
        return differences

    def abandon(self) -> None:
        for server in self._info:
            server.abandon()

    def _healthy(self) -> list[Server]:
        return [server for server in self._info if server not in self.errors]


def _by_url(differences: dict[Server, str | None]) -> dict[str, str]:
    return {server.url: text for server, text in differences.items() if text}


def _ask_for_info(server: Server) -> _ServerInfo:
    try:
        model = server.get("/v1/models")["data"][0]["id"]
        workers = int(server.get("/get_world_size")["world_size"])
    except (LookupError, TypeError, ValueError):
        raise ServerError("does not answer as vLLM does") from None
    return _ServerInfo(model, workers, server.find_route())
