"""The trainer's side of a sync into vLLM servers.

The trainer's ranks and the servers' workers form a session over sockets, and the first rank leads
the servers through it by HTTP. The trainer's ranks also keep a transport among themselves, which no
server can break. Over that they agree which servers have failed, and start again without those.
"""

import os
import re
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch.distributed as dist

from lockstep._weightsync.layout import Layout
from lockstep._weightsync.link import announce, decide, gather
from lockstep._weightsync.pieces import Pieces
from lockstep._weightsync.session import NOTHING, Options, Session
from lockstep._weightsync.transport.group import for_decisions
from lockstep._weightsync.transport.sockets import Sockets
from lockstep._weightsync.vllm import logprobs
from lockstep._weightsync.vllm.fleet import Fleet
from lockstep._weightsync.vllm.http import Calls
from lockstep._weightsync.weights import Weights

PATIENCE = 5.0
"""The seconds that a server has to answer once a transfer has broken off, or else is to blame."""

_CATCH_UP = "a server that is back catches up at the next run(); until then it may stay paused"
_NO_CULPRIT = "hint: the servers answer, so the network failed or the timeout is too short"
_SAME_MODEL = (
    "\nhint: it is paused again; check that it has the trainer's config, and that nothing but the "
    "weights changes what the trainer's model computes"
)


class _Run(NamedTuple):
    source: Pieces
    verify: bool
    version: str
    expected: logprobs.Expected | None


class _SetbackError(Exception):
    """Some servers have failed, or if none has, a connection was lost."""

    def __init__(self, failures: dict[str, str], lost: str | None = None) -> None:
        self.failures, self.lost = failures, lost


class ServerSync:
    def __init__(
        self,
        weights: Weights,
        urls: Sequence[str],
        api_key: str | None,
        address: str | None,
        group: "dist.ProcessGroup | None",
        options: Options,
        timeout: float,
    ) -> None:
        self._weights, self._options, self._timeout = weights, options, timeout
        self._api_key, self._address = api_key or os.environ.get("VLLM_API_KEY"), address
        # The first rank may spend the whole timeout on a server while the others wait for it.
        self._trainers = for_decisions(group, timeout, slack=2 * PATIENCE)
        self._first = self._trainers.rank == 0
        self._thread = ThreadPoolExecutor(1, "lockstep-sync")
        self._fleet: Fleet  # on the first rank alone, like the calls that are open to it
        self._calls: Calls[Any]
        self._pending: Future[None] | None = None
        self._urls: list[str] = []  # of the session
        self._compared = False  # whether the session's servers have had their first comparison
        self._sockets: Sockets | None = None
        self.session: Session | None = None

        def describe() -> str:
            weights.merges = weights.renames = True
            weights.describe()
            return socket.gethostname()

        machines = decide(self._trainers, describe, lambda hosts: [len({*hosts})] * len(hosts))
        self._other_machines = machines > 1
        try:
            self._join(announce(self._trainers, lambda: _distinct(urls)))
        except _SetbackError as setback:
            raise ConnectionError(_lines(setback.failures) or setback.lost) from None

    def run(self, to: Sequence[str], verify: bool, block: bool, version: str) -> None:
        self.wait()
        sources: list[Pieces] = []

        def prepare() -> bool:
            sources.append(self._weights.read() if block else self._weights.read().snapshot())
            return verify

        def survey(asked: list[bool]) -> list[Any]:
            urls = _distinct(to)
            usable = urls == self._urls and self._sockets is not None and self._sockets.intact
            return [(urls, usable, any(asked))] * len(asked)

        urls, usable, verify = decide(self._trainers, prepare, survey)
        if not usable:
            self._leave()
        expected = None
        if verify or not self._compared:
            model = self._weights.model
            scores = decide(self._trainers, lambda: logprobs.from_model(model), list)
            expected = scores and logprobs.Expected(*scores)
        run = _Run(sources[0], verify, version, expected)
        if block:
            self._deliver(urls, run)
        else:
            self._pending = self._thread.submit(self._deliver, urls, run)

    def wait(self) -> None:
        if pending := self._pending:
            pending.exception()  # If this wait is interrupted, the run is still pending.
            self._pending = None
            pending.result()

    def _deliver(self, urls: list[str], run: _Run) -> None:
        """Sync as many servers as can be, and then raise for the others."""
        failures: dict[str, str] = {}
        retried = False
        while left := [url for url in urls if url not in failures]:
            try:
                if self.session is None:
                    self._join(left)
                failures |= self._sync(run)
                break
            except _SetbackError as setback:
                failures |= setback.failures
                if not setback.failures and retried:
                    raise ConnectionError(f"{setback.lost}\n{_NO_CULPRIT}") from None
                retried |= not setback.failures
        if failures:
            self._leave()
            others = "the other servers are synced, and " * (len(failures) < len(urls))
            raise ConnectionError(f"{_lines(failures)}\nhint: {others}{_CATCH_UP}")

    def _join(self, urls: list[str]) -> None:
        trainers, timeout = self._trainers, self._timeout

        def invite() -> Any:
            self._fleet = fleet = Fleet(urls, self._api_key, timeout)
            if fleet.failures:
                return fleet.failures, None
            size = trainers.size + fleet.workers
            host = self._address or fleet.own_address(self._other_machines)
            self._sockets = sockets = Sockets(0, size, fleet.secret, timeout, host)
            address = sockets.listen()
            terms = {"address": address, "timeout": timeout, "options": self._options}
            self._calls = fleet.invite(trainers.size, sockets.call_off, **terms)
            return {}, (size, fleet.secret, address, fleet.legend())

        failures, invitation = announce(trainers, invite)
        if failures:
            raise _SetbackError(failures)
        size, secret, address, legend = invitation
        self._sockets = sockets = self._sockets or Sockets(trainers.rank, size, secret, timeout)

        def join() -> None:
            sockets.connect(dict.fromkeys(range(1, size)) if self._first else {0: address})
            self.session = Session(sockets, self._weights.layout, Layout(), self._options)
            if scorings := gather(sockets, None):
                self._fleet.scorings = scorings

        try:
            self._with_workers(join)
        except ValueError as error:
            if not re.search(r"ranks? \d", str(error)):
                raise
            raise ValueError(f"{error}\nwhere {legend}") from error.__cause__
        self._urls = urls

    def _sync(self, run: _Run) -> dict[str, str]:
        """Return the servers that failed after the transfer, when the others need no new one."""
        trainers, session, sockets = self._trainers, self.session, self._sockets
        assert session
        assert sockets
        decide(trainers, lambda: session.check(run.source))

        def pause() -> dict[str, str]:
            self._fleet.pause()
            if not self._fleet.failures:
                self._calls = self._fleet.update(run.verify, sockets.call_off)
            return self._fleet.failures

        if failures := announce(trainers, pause):
            self._leave()
            raise _SetbackError(failures)
        self._with_workers(lambda: session.run(run.source, NOTHING, run.verify))
        failures = announce(trainers, lambda: self._fleet.resume(run.version))
        if expected := run.expected:
            faults, failures = announce(
                trainers, lambda: (self._fleet.compare(expected), self._fleet.failures)
            )
            if faults:
                self._compared = False
                raise RuntimeError(_lines(faults) + _SAME_MODEL)
            self._compared = True
        return dict(failures)

    def _with_workers(self, work: Callable[[], None]) -> None:
        """Do a stage of the session, during which the first rank has a call open to each server."""

        def attempt() -> str | None:
            try:
                work()
            except BaseException as error:
                self._leave()
                if isinstance(error, ConnectionError):
                    return str(error)
                raise
            return None

        def judge(reports: list[str | None]) -> list[Any]:
            lost = next(filter(None, reports), None)
            self._fleet.hear(self._calls, PATIENCE if lost else self._timeout)
            verdict = self._fleet.failures, lost and f"{lost}; {self._fleet.legend()}"
            return [verdict] * len(reports)

        try:
            failures, lost = decide(self._trainers, attempt, judge)
        except BaseException:
            self._leave()
            raise
        if failures or lost:
            self._leave()
            raise _SetbackError(failures, lost)

    def _leave(self) -> None:
        if self._sockets:
            self._sockets.close()
        self._sockets = self.session = None
        self._compared = False


def _distinct(urls: Sequence[str]) -> list[str]:
    if not urls:
        raise ValueError("to= has no server")
    return list(dict.fromkeys(urls))


def _lines(failures: dict[str, str]) -> str:
    return "\n".join(f"the server {url} {what}" for url, what in failures.items())
