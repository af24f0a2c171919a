"""The trainer's side of a sync into vLLM servers.

The trainer's ranks and the servers' workers form one session over TCP. The trainer's first rank
takes the servers through each stage by HTTP. The trainer's ranks also have a connection among
themselves, which no server can break. Over that connection they agree on which servers have
failed, and then start a new session without those servers.

Ctrl-C is let in only while the first rank waits for servers. The other ranks then hear of it as of
any other error, so the trainer's ranks stay in step and can run again.
"""

import contextlib
import functools
import os
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch.distributed as dist

from lockstep import _interrupts as interrupts
from lockstep._weightsync import replicas
from lockstep._weightsync.coordinator import Coordinator
from lockstep._weightsync.layout import Layout
from lockstep._weightsync.reader import WeightReader
from lockstep._weightsync.session import Options, Session
from lockstep._weightsync.transport.group import control_transport
from lockstep._weightsync.transport.sockets import SocketTransport
from lockstep._weightsync.views import NO_WEIGHTS, LocalWeights
from lockstep._weightsync.vllm import logprobs
from lockstep._weightsync.vllm.client import ParallelCalls
from lockstep._weightsync.vllm.locks import HeldByThisProcessError, ServerLocks
from lockstep._weightsync.vllm.server_group import ServerGroup

_ANSWER_SECONDS = 5.0
"""After a transfer has broken off, a server that does not answer within this time is the cause."""

_CATCH_UP = "a server that is back catches up at the next run(); until then it may stay paused"
_NO_SERVER_FAILED = "hint: the servers answer, so the network failed or the timeout is too short"
_SAME_MODEL = (
    "check that it has the trainer's config, and that nothing but the weights changes what the "
    "trainer's model computes"
)


class _Update(NamedTuple):
    """All that one run needs of the model. With ``block=False``, the weights are a copy."""

    urls: list[str]
    weights: LocalWeights
    verify: bool
    version: str
    expected: logprobs.Expected | None


class _StageFailedError(Exception):
    """Servers have failed, or a connection was lost. All the trainer's ranks raise this together.

    Attributes:
        failures: What has gone wrong with each failed server, by URL.
        lost_connection: The description of a lost connection, if there was one.
        held_by_this_process: Whether all failures are locks of another WeightSync of this process.
    """

    def __init__(
        self,
        failures: dict[str, str],
        lost_connection: str | None = None,
        held_by_this_process: bool = False,
    ) -> None:
        self.failures, self.lost_connection = failures, lost_connection
        self.held_by_this_process = held_by_this_process


class ServerSync:
    """What a WeightSync with ``to`` does. All ranks of the trainer make the same calls.

    Attributes:
        session: The session with the workers. It is None after a failure, until the next run.
    """

    def __init__(
        self,
        sender: WeightReader,
        urls: Sequence[str],
        api_key: str | None,
        address: str | None,
        group: "dist.ProcessGroup | None",
        options: Options,
        timeout: float,
    ) -> None:
        self._sender, self._options, self._timeout = sender, options, timeout
        self._api_key, self._address = api_key or os.environ.get("VLLM_API_KEY"), address
        # The first rank may spend the whole timeout on a server while the other ranks wait for it.
        self._control = control_transport(group, timeout, extra_seconds=2 * _ANSWER_SECONDS)
        self._trainers = Coordinator(self._control)
        self._is_first = self._trainers.rank == 0
        self._thread = ThreadPoolExecutor(1, "lockstep-sync")
        self._background_run: Future[None] | None = None
        self._locks = ServerLocks(sender.source, timeout)
        weakref.finalize(self, self._locks.release)
        # Only the first rank has the servers, and the requests that are open during a stage.
        self._servers: ServerGroup | None = None
        self._open_requests: ParallelCalls[Any]
        self._session_urls: list[str] = []
        self._transport: SocketTransport | None = None
        self.session: Session | None = None

        def describe() -> Any:
            sender.merge_adapters = sender.use_checkpoint_names = True
            return socket.gethostname(), sender.describe().to_json()

        def divide(reports: list[Any]) -> list[Any]:
            hosts, layouts = zip(*reports, strict=True)
            shares = replicas.divide([*map(Layout.from_json, layouts)])
            return [(len({*hosts}) > 1, share.to_json()) for share in shares]

        with interrupts.postponed():
            self._has_other_machines, share = self._trainers.coordinate(describe, divide)
            self._own_share = Layout.from_json(share)
            try:
                self._start_session(self._trainers.from_first(lambda: _distinct(urls)))
            except _StageFailedError as error:
                # In `sync = WeightSync(...)`, the old object holds its locks until this
                # constructor returns. So that refusal is left for the first run to raise.
                if not error.held_by_this_process:
                    self._locks.release()
                    text = _describe(error.failures) or error.lost_connection
                    raise ConnectionError(text) from None
            except BaseException:
                self._locks.release()
                raise

    def run(self, urls: Sequence[str], verify: bool, block: bool, version: str) -> None:
        self.wait()
        with interrupts.postponed(), self._unlocking_if_a_rank_is_lost():
            update = self._prepare(urls, verify, block, version)
            if block:
                self._update_all(update)
            else:
                update_all = self._unlocking_if_a_rank_is_lost()(self._update_all)
                self._background_run = self._thread.submit(update_all, update)

    def wait(self) -> None:
        if run := self._background_run:
            run.exception()  # If Ctrl-C interrupts this wait, a later call must wait again.
            self._background_run = None
            run.result()

    def release(self) -> None:
        try:
            self.wait()
        finally:
            self._end_session()
            self._locks.release()

    def _prepare(self, urls: Sequence[str], verify: bool, block: bool, version: str) -> _Update:
        """Do all of a run that needs the model, so that training can go on during the rest."""
        weights: list[LocalWeights] = []

        def read() -> tuple[bool, bool]:
            own = self._sender.read().within(self._own_share)
            weights.append(own if block else own.snapshot())
            return verify, self._transport is not None and self._transport.intact

        def choose_stages(reports: list[Any]) -> list[Any]:
            wants_verify, is_connected = zip(*reports, strict=True)
            distinct, servers = _distinct(urls), self._servers
            self._locks.release(keep=distinct)
            if servers and (differences := servers.deferred_differences()):
                raise RuntimeError(
                    f"{_describe(differences)}\nhint: it answered when it was woken after the last "
                    f"run, and nothing was sent now; {_SAME_MODEL}"
                )
            keep_session = distinct == self._session_urls and all(is_connected)
            is_checked = keep_session and servers is not None and servers.logprobs_checked
            check_logprobs = any(wants_verify) or not is_checked
            return [(distinct, keep_session, any(wants_verify), check_logprobs)] * len(reports)

        first_urls, keep_session, all_verify, check_logprobs = self._trainers.coordinate(
            read, choose_stages
        )
        if not keep_session:
            self._end_session()
        expected = None
        if check_logprobs:
            expected = self._trainers.together(lambda: logprobs.from_model(self._sender.model))
            # The ranks must agree on whether there is a check, so all use the first rank's scores.
            scores = self._trainers.from_first(lambda: expected)
            expected = logprobs.Expected(*scores) if scores else None
        return _Update(first_urls, weights[0], all_verify, version, expected)

    def _update_all(self, update: _Update) -> None:
        """Sync as many servers as possible, and then raise for the others."""
        failures: dict[str, str] = {}
        has_retried = False
        while remaining := [url for url in update.urls if url not in failures]:
            try:
                if self.session is None:
                    self._start_session(remaining)
                failures |= self._update_session(update)
                break
            except _StageFailedError as error:
                failures |= error.failures
                if not error.failures:  # Only a connection was lost. Try once more with all.
                    if has_retried:
                        text = f"{error.lost_connection}\n{_NO_SERVER_FAILED}"
                        raise ConnectionError(text) from None
                    has_retried = True
        if failures:
            self._end_session()
            others = "the other servers are synced, and " * (len(failures) < len(update.urls))
            raise ConnectionError(f"{_describe(failures)}\nhint: {others}{_CATCH_UP}")

    def _start_session(self, urls: list[str]) -> None:
        """Lock the servers, and connect their workers and the trainer's ranks to the first rank."""
        trainers, timeout = self._trainers, self._timeout

        @interrupts.allowed()
        def ask_servers_to_join() -> dict[str, Any]:
            self._servers = servers = ServerGroup(urls, self._api_key, timeout)
            if not servers.errors:
                servers.lock(self._locks, self._own_address(servers))
            if errors := servers.errors.values():
                held = all(isinstance(error, HeldByThisProcessError) for error in errors)
                return {"failures": servers.failures, "held_by_this_process": held}
            size, host = trainers.size + servers.workers, self._own_address(servers)
            self._transport = transport = SocketTransport(0, size, servers.secret, timeout, host)
            address = transport.listen()
            fields = {"address": address, "timeout": timeout, "options": self._options}
            self._open_requests = servers.start_joining(
                self._locks, trainers.size, transport.cancel, **fields
            )
            return {"size": size, "secret": servers.secret, "address": address}

        def join(transport: SocketTransport, address: Any) -> None:
            peers = dict.fromkeys(range(1, transport.size)) if self._is_first else {0: address}
            transport.connect(peers)
            legend = self._servers.rank_legend() if self._servers else ""
            self.session = Session(transport, self._own_share, Layout(), self._options, legend)
            scorings = Coordinator(transport).to_first(None)
            if scorings and self._servers:
                self._servers.scorings = scorings

        with self._ending_session_on_failure():
            answer = trainers.from_first(ask_servers_to_join)
            if "failures" in answer:
                raise _StageFailedError(**answer)
            self._transport = self._transport or SocketTransport(
                trainers.rank, answer["size"], answer["secret"], timeout
            )
            self._with_workers(functools.partial(join, self._transport, answer["address"]))
        self._session_urls = urls

    def _own_address(self, servers: ServerGroup) -> str:
        return self._address or servers.own_address(self._has_other_machines)

    def _update_session(self, update: _Update) -> dict[str, str]:
        """Pause, update, resume and check the session's servers.

        Returns:
            The servers that failed after the transfer. The others need no new transfer then.
        """
        session, transport = self.session, self._transport
        assert session
        assert transport
        self._trainers.together(lambda: session.check_values(update.weights))

        def pause(servers: ServerGroup) -> dict[str, str]:
            servers.lock(self._locks, self._own_address(servers))  # The lock may have been lost.
            if not servers.errors:
                servers.pause()
            if not servers.errors:
                self._open_requests = servers.start_receiving(update.verify, transport.cancel)
            return servers.failures

        def resume(servers: ServerGroup) -> dict[str, str]:
            servers.resume(update.version)
            return servers.failures

        with self._ending_session_on_failure():
            if failures := self._on_first_rank(pause):
                raise _StageFailedError(failures)
            self._with_workers(lambda: session.run(update.weights, NO_WEIGHTS, update.verify))
            failures = self._on_first_rank(resume)
            if expected := update.expected:
                differences, failures = self._on_first_rank(
                    lambda servers: (servers.check_logprobs(expected), servers.failures)
                )
                if differences:
                    raise RuntimeError(
                        f"{_describe(differences)}\nhint: it is paused again; {_SAME_MODEL}"
                    )
        return dict(failures)

    def _on_first_rank(self, stage: Callable[[ServerGroup], Any]) -> Any:
        """Take the servers through a stage on the first rank, and return the result on all."""
        return self._trainers.from_first(lambda: self._interruptibly(stage))

    def _interruptibly(self, stage: Callable[[ServerGroup], Any]) -> Any:
        assert self._servers
        with interrupts.allowed():
            return stage(self._servers)

    def _with_workers(self, work: Callable[[], None]) -> None:
        """Do a stage of the session, during which the first rank has a request open to each server.

        If a connection is lost, the answers to those requests show which server is the cause.
        """

        def attempt() -> str | None:
            try:
                with interrupts.allowed() if self._is_first else contextlib.nullcontext():
                    work()
            except BaseException as error:
                self._end_session()
                if isinstance(error, ConnectionError):
                    return str(error)
                raise
            return None

        def find_failures(lost_connections: list[str | None]) -> list[Any]:
            lost = next(filter(None, lost_connections), None)

            def wait_for_answers(servers: ServerGroup) -> Any:
                servers.wait_for(self._open_requests, _ANSWER_SECONDS if lost else self._timeout)
                return servers.failures, lost and f"{lost}; {servers.rank_legend()}"

            return [self._interruptibly(wait_for_answers)] * len(lost_connections)

        failures, lost_connection = self._trainers.coordinate(attempt, find_failures)
        if failures or lost_connection:
            raise _StageFailedError(failures, lost_connection)

    @contextlib.contextmanager
    def _ending_session_on_failure(self) -> Iterator[None]:
        """Close the session if the block raises, so that the workers stop waiting for it."""
        try:
            yield
        except BaseException:
            self._end_session()
            if self._servers:
                self._servers.abandon()
            raise

    @contextlib.contextmanager
    def _unlocking_if_a_rank_is_lost(self) -> Iterator[None]:
        """A trainer that has lost a rank can never run again, so it must not keep the servers."""
        try:
            yield
        finally:
            if self._control.broken:
                self._end_session()
                self._locks.release()

    def _end_session(self) -> None:
        if self._transport:
            self._transport.close()
        self._transport = self.session = None


def _distinct(urls: Sequence[str]) -> list[str]:
    if not urls:
        raise ValueError("to= has no server")
    return list(dict.fromkeys(urls))


def _describe(problems: dict[str, str]) -> str:
    return "\n".join(f"the server {url} {problem}" for url, problem in problems.items())
