"""What the first trainer rank asks of the servers, at each stage of a sync."""

import contextlib
import ipaddress
import secrets
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from lockstep._weightsync.transport import name_ranks
from lockstep._weightsync.vllm import logprobs
from lockstep._weightsync.vllm.claims import Claims
from lockstep._weightsync.vllm.http import Calls, RefusedError, Server, ServerError

Result = TypeVar("Result")

_PAUSE = "/pause?mode=keep&clear_cache=true"
_RESUME = "/wake_up?tags=scheduling"
"""Unlike /resume, this leaves a server paused while any of its memory is asleep. Such a server
resumes by itself when the rest is woken."""


class _Served(NamedTuple):
    model: str
    workers: int


class Fleet:
    """The servers of one session.

    Attributes:
        failures: By URL, what has gone wrong with a server.
        scorings: By rank, what each worker has said of how it scores tokens.
        compared: Whether every server has given the trainer's log-probabilities.
    """

    def __init__(self, urls: Sequence[str], api_key: str | None, timeout: float) -> None:
        self.secret, self._timeout = secrets.token_hex(32), timeout
        self.failures: dict[str, str] = {}
        self.scorings: list[Any] = []
        self._served = self._ask([Server(url, api_key, timeout) for url in urls], _survey)
        self._ranks: dict[Server, range] = {}
        self._first_run, self.compared = True, False
        self._asleep: list[Server] = []  # whose KV cache was asleep in the last run
        self._comparing: Calls[str | None] | None = None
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

    def claim(self, claims: Claims, host: str) -> None:
        self._ask(self._served, lambda s: claims.renew(s, self._served[s].workers, host))

    def invite(
        self, claims: Claims, first_rank: int, on_failure: Callable[[], None], **terms: Any
    ) -> Calls[None]:
        """Have the workers join the session, as the ranks from the one given."""
        for server, served in self._served.items():
            self._ranks[server] = range(first_rank, first_rank := first_rank + served.workers)
        terms |= {"secret": self.secret, "ranks": first_rank}

        def join(server: Server) -> None:
            claims.call(server, terms | {"first_rank": self._ranks[server].start}, patient=True)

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
        def resume(server: Server) -> bool:
            server.post("/finish_weight_update", {"weight_version": version})
            if not server.post("/reset_prefix_cache?reset_running_requests=true")["success"]:
                raise ServerError("could not clear its prefix cache")
            return bool(server.post(_RESUME)["status"] == "awake")

        self._asleep = [s for s, awake in self._ask(self._sound(), resume).items() if not awake]
        self._first_run = False
        return self.failures

    def compare(self, expected: logprobs.Expected) -> dict[str, str]:
        """Pause the servers that compute something else, and say by URL how they differ.

        A server whose KV cache is asleep answers once it is woken: see ``late_faults``.
        """

        def ask(server: Server) -> str | None:
            scoring = logprobs.Scoring(*self.scorings[self._ranks[server].start])
            model, asleep = self._served[server].model, server in self._asleep
            fault = logprobs.disagreement(server, model, scoring, expected, patient=asleep)
            if fault and not asleep:
                with contextlib.suppress(ServerError):
                    server.post(_PAUSE)
            return fault

        self._comparing = Calls(self._asleep, ask) if self._asleep else None
        faults = _faults(self._ask([s for s in self._sound() if s not in self._asleep], ask))
        self.compared = not faults
        return faults

    def late_faults(self) -> dict[str, str]:
        """Say how the servers that were asleep differ. One that has not answered is asked again."""
        calls, self._comparing = self._comparing, None
        if calls is None:
            return {}
        answers, unanswered = calls.finish(0)
        faults = _faults(answers)
        self.compared &= not (faults or unanswered)
        return faults

    def abandon(self) -> None:
        for server in self._served:
            server.abandon()

    def _sound(self) -> list[Server]:
        return [server for server in self._served if server.url not in self.failures]


def _faults(answers: dict[Server, str | None]) -> dict[str, str]:
    return {server.url: fault for server, fault in answers.items() if fault}


def _survey(server: Server) -> _Served:
    try:
        model = server.get("/v1/models")["data"][0]["id"]
        return _Served(model, int(server.get("/get_world_size")["world_size"]))
    except (LookupError, TypeError, ValueError):
        raise ServerError("does not answer as vLLM does") from None
