"""The trainer's side of a sync into vLLM servers.

The trainer's ranks and the servers' workers form a session over sockets, and the first rank leads
the servers through it by HTTP. The trainer's ranks also keep a transport among themselves, which no
server can break. Over that they agree which servers have failed, and start again without those.

Ctrl-C is allowed only where the first rank waits for servers. The other ranks hear of it there as
of any other error, so the trainer's ranks stay in step and can run again.
"""

import contextlib
import functools
import os
import re
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch.distributed as dist

from lockstep._weightsync import interrupts, replicas
from lockstep._weightsync.layout import Layout
from lockstep._weightsync.link import announce, decide, gather
from lockstep._weightsync.pieces import Pieces
from lockstep._weightsync.session import NOTHING, Options, Session
from lockstep._weightsync.transport.group import for_decisions
from lockstep._weightsync.transport.sockets import Sockets
from lockstep._weightsync.vllm import logprobs
from lockstep._weightsync.vllm.claims import HELD_HERE, Claims
from lockstep._weightsync.vllm.fleet import Fleet
from lockstep._weightsync.vllm.http import Calls
from lockstep._weightsync.weights import Weights

PATIENCE = 5.0
"""The seconds that a server has to answer once a transfer has broken off, or else is to blame."""

_CATCH_UP = "a server that is back catches up at the next run(); until then it may stay paused"
_NO_CULPRIT = "hint: the servers answer, so the network failed or the timeout is too short"
_SAME_MODEL = (
    "check that it has the trainer's config, and that nothing but the weights changes what the "
    "trainer's model computes"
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
        self._claims = Claims(weights.source, timeout)
        weakref.finalize(self, self._claims.release)
        self._fleet: Fleet | None = None  # on the first rank alone, like the calls that are open
        self._calls: Calls[Any]
        self._pending: Future[None] | None = None
        self._urls: list[str] = []  # of the session
        self._sockets: Sockets | None = None
        self.session: Session | None = None

        def describe() -> Any:
            weights.merges = weights.renames = True
            return socket.gethostname(), weights.describe().to_json()

        def divide(reports: list[Any]) -> list[Any]:
            hosts, layouts = zip(*reports, strict=True)
            shares = replicas.divide([*map(Layout.from_json, layouts)])
            return [(len({*hosts}) > 1, share.to_json()) for share in shares]

        with interrupts.postponed():
            self._other_machines, share = decide(self._trainers, describe, divide)
            self._share = Layout.from_json(share)  # what this rank sends
            try:
                self._join(announce(self._trainers, lambda: _distinct(urls)))
            except _SetbackError as setback:
                # After `sync = WeightSync(...)`, the old one is gone by the time of the first run.
                if {*setback.failures.values()} != {HELD_HERE}:
                    self._claims.release()
                    raise ConnectionError(_lines(setback.failures) or setback.lost) from None
            except BaseException:
                self._claims.release()
                raise

    def run(self, to: Sequence[str], verify: bool, block: bool, version: str) -> None:
        self.wait()
        with interrupts.postponed(), self._releasing_if_broken():
            urls, run = self._prepare(to, verify, block, version)
            if block:
                self._deliver(urls, run)
            else:
                deliver = self._releasing_if_broken()(self._deliver)
                self._pending = self._thread.submit(deliver, urls, run)

    def _prepare(
        self, to: Sequence[str], verify: bool, block: bool, version: str
    ) -> tuple[list[str], _Run]:
        """Do all that needs the model, and return the first rank's URLs."""
        sources: list[Pieces] = []

        def read() -> tuple[bool, bool]:
            source = self._weights.read().within(self._share)
            sources.append(source if block else source.snapshot())
            return verify, self._sockets is not None and self._sockets.intact

        def survey(reports: list[Any]) -> list[Any]:
            asked, connected = zip(*reports, strict=True)
            urls, fleet = _distinct(to), self._fleet
            self._claims.release(keep=urls)
            if fleet and (faults := fleet.late_faults()):
                raise RuntimeError(
                    f"{_lines(faults)}\nhint: it answered when it was woken after the last run, "
                    f"and nothing was sent now; {_SAME_MODEL}"
                )
            usable = urls == self._urls and all(connected)
            compares = any(asked) or not (usable and fleet and fleet.compared)
            return [(urls, usable, any(asked), compares)] * len(reports)

        urls, usable, verify, compares = decide(self._trainers, read, survey)
        if not usable:
            self._leave()
        expected = None
        if compares:
            model = self._weights.model
            scores = decide(self._trainers, lambda: logprobs.from_model(model), list)
            expected = scores and logprobs.Expected(*scores)
        return urls, _Run(sources[0], verify, version, expected)

    def wait(self) -> None:
        if pending := self._pending:
            pending.exception()  # If this wait is interrupted, the run is still pending.
            self._pending = None
            pending.result()

    def release(self) -> None:
        try:
            self.wait()
        finally:
            self._leave()
            self._claims.release()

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
            if not fleet.failures:
                fleet.claim(self._claims, self._host(fleet))
            if fleet.failures:
                return fleet.failures, None
            size = trainers.size + fleet.workers
            self._sockets = sockets = Sockets(0, size, fleet.secret, timeout, self._host(fleet))
            address = sockets.listen()
            terms = {"address": address, "timeout": timeout, "options": self._options}
            self._calls = fleet.invite(self._claims, trainers.size, sockets.call_off, **terms)
            return {}, (size, fleet.secret, address, fleet.legend())

        def join(sockets: Sockets) -> None:
            sockets.connect(dict.fromkeys(range(1, size)) if self._first else {0: address})
            self.session = Session(sockets, self._share, Layout(), self._options)
            if (scorings := gather(sockets, None)) and self._fleet:
                self._fleet.scorings = scorings

        with self._leaving_on_failure():
            failures, invitation = announce(trainers, interrupts.allowed()(invite))
            if failures:
                raise _SetbackError(failures)
            size, secret, address, legend = invitation
            self._sockets = self._sockets or Sockets(trainers.rank, size, secret, timeout)
            try:
                self._with_workers(functools.partial(join, self._sockets))
            except ValueError as error:
                if not re.search(r"ranks? \d", str(error)):
                    raise
                raise ValueError(f"{error}\nwhere {legend}") from error.__cause__
        self._urls = urls

    def _host(self, fleet: Fleet) -> str:
        return self._address or fleet.own_address(self._other_machines)

    def _sync(self, run: _Run) -> dict[str, str]:
        """Return the servers that failed after the transfer, when the others need no new one."""
        session, sockets = self.session, self._sockets
        assert session
        assert sockets
        decide(self._trainers, lambda: session.check(run.source))

        def pause(fleet: Fleet) -> dict[str, str]:
            fleet.claim(self._claims, self._host(fleet))  # in case the claim has been lost
            if not fleet.failures:
                fleet.pause()
            if not fleet.failures:
                self._calls = fleet.update(run.verify, sockets.call_off)
            return fleet.failures

        with self._leaving_on_failure():
            if failures := self._lead(pause):
                raise _SetbackError(failures)
            self._with_workers(lambda: session.run(run.source, NOTHING, run.verify))
            failures = self._lead(lambda fleet: fleet.resume(run.version))
            if expected := run.expected:
                faults, failures = self._lead(lambda f: (f.compare(expected), f.failures))
                if faults:
                    raise RuntimeError(f"{_lines(faults)}\nhint: it is paused again; {_SAME_MODEL}")
        return dict(failures)

    def _lead(self, stage: Callable[[Fleet], Any]) -> Any:
        """Have the first rank take the servers through a stage, and return its result on all."""
        return announce(self._trainers, lambda: self._on_fleet(stage))

    def _on_fleet(self, stage: Callable[[Fleet], Any]) -> Any:
        assert self._fleet
        with interrupts.allowed():
            return stage(self._fleet)

    def _with_workers(self, work: Callable[[], None]) -> None:
        """Do a stage of the session, during which the first rank has a call open to each server."""

        def attempt() -> str | None:
            try:
                with interrupts.allowed() if self._first else contextlib.nullcontext():
                    work()
            except BaseException as error:
                self._leave()
                if isinstance(error, ConnectionError):
                    return str(error)
                raise
            return None

        def judge(reports: list[str | None]) -> list[Any]:
            lost = next(filter(None, reports), None)

            def hear(fleet: Fleet) -> Any:
                fleet.hear(self._calls, PATIENCE if lost else self._timeout)
                return fleet.failures, lost and f"{lost}; {fleet.legend()}"

            return [self._on_fleet(hear)] * len(reports)

        failures, lost = decide(self._trainers, attempt, judge)
        if failures or lost:
            raise _SetbackError(failures, lost)

    @contextlib.contextmanager
    def _leaving_on_failure(self) -> Iterator[None]:
        """End the session and its requests, so that the workers stop waiting for this trainer."""
        try:
            yield
        except BaseException:
            self._leave()
            if self._fleet:
                self._fleet.abandon()
            raise

    @contextlib.contextmanager
    def _releasing_if_broken(self) -> Iterator[None]:
        """A trainer that has lost one of its ranks can never run again, and so counts as dead."""
        try:
            yield
        finally:
            if self._trainers.broken:
                self._leave()
                self._claims.release()

    def _leave(self) -> None:
        if self._sockets:
            self._sockets.close()
        self._sockets = self.session = None


def _distinct(urls: Sequence[str]) -> list[str]:
    if not urls:
        raise ValueError("to= has no server")
    return list(dict.fromkeys(urls))


def _lines(failures: dict[str, str]) -> str:
    return "\n".join(f"the server {url} {what}" for url, what in failures.items())
