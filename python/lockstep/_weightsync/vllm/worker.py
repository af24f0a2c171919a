"""A vLLM worker's side of a sync: it joins the trainer's session as one more rank.

A worker that loses its connection to a peer still answers the trainer's HTTP request normally. That
tells the trainer that this server is not the cause of the failure.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.distributed.weight_transfer import base

from lockstep._upstream.vllm.reloading import logger, weights_are_asleep
from lockstep._weightsync.coordinator import Coordinator, send_json
from lockstep._weightsync.layout import Layout
from lockstep._weightsync.session import Options, Session
from lockstep._weightsync.transport.sockets import SocketTransport, UnreachableError
from lockstep._weightsync.views import NO_WEIGHTS
from lockstep._weightsync.vllm import PROTOCOL
from lockstep._weightsync.vllm.loader import VllmLoader
from lockstep._weightsync.vllm.logprobs import Scoring


@dataclass
class ConnectRequest(base.WeightTransferInitInfo):  # type: ignore[misc]
    """Asks a server's workers to connect to the trainer's first rank.

    Attributes:
        url: The trainer's name for this server.
        trainer_token: A secret that is the same in all requests of one trainer.
        trainer_name: What errors call the trainer.
        address: Where the trainer's first rank listens.
        secret: The key of the connection's handshake.
        first_rank: The rank of this server's first worker.
        ranks: How many ranks connect in all.
        options: The options of a session, or None if the connection is for a lock.
    """

    protocol: int
    url: str
    trainer_token: str
    trainer_name: str
    address: tuple[str, int]
    secret: str
    first_rank: int
    ranks: int
    timeout: float
    options: list[Any] | None = None


@dataclass
class UpdateRequest(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    """Asks the workers to take part in one run of the session that has this secret."""

    secret: str
    verify: bool


class _LockConnection(NamedTuple):
    """Even a refused connection stays open until the trainer has read the refusal and closed it."""

    request: ConnectRequest
    transport: SocketTransport
    is_granted: bool


class Engine(base.WeightTransferEngine):  # type: ignore[misc]
    """The weight transfer backend that vLLM knows as "lockstep"."""

    init_info_cls, update_info_cls = ConnectRequest, UpdateRequest
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loader = VllmLoader(self.model, self.vllm_config)
        self._transport: SocketTransport | None = None
        self._session: Session | None = None
        self._secret, self._has_received = "", False
        self._lock_connections: list[_LockConnection] = []

    def parse_init_info(self, init_dict: dict[str, Any]) -> Any:
        if (theirs := init_dict.get("protocol")) != PROTOCOL:
            raise ValueError(
                f"the trainer speaks protocol {theirs} of Lockstep, and the server {PROTOCOL}; "
                "install the same release on both"
            )
        return super().parse_init_info(init_dict)

    def init_transfer_engine(self, request: ConnectRequest) -> None:
        parallel = self.parallel_config
        worker = parallel.data_parallel_index * parallel.world_size + parallel.rank
        rank = request.first_rank + worker
        transport = SocketTransport(rank, request.ranks, request.secret, request.timeout)
        if request.options is None:
            self._answer_lock_request(request, transport)
        else:
            self._join_session(request, transport, Options(*request.options))

    def _answer_lock_request(self, request: ConnectRequest, transport: SocketTransport) -> None:
        """Each run begins by renewing its lock, so a refusal here leaves the server untouched."""
        refusal: dict[str, Any] = {}
        if holder := self._other_holder(request):
            refusal = {"held_by": holder}
        elif weights_are_asleep():
            refusal = {"asleep": True}
        with transport.guard():
            transport.connect({0: request.address})
            send_json(transport, {0: refusal})
        self._lock_connections.append(_LockConnection(request, transport, not refusal))

    def _other_holder(self, request: ConnectRequest) -> str | None:
        """Return the name of the trainer that has the lock, if that is not the one that asks."""
        self._lock_connections = [c for c in self._lock_connections if c.transport.intact]
        for lock in self._lock_connections:
            if lock.is_granted and lock.request.trainer_token != request.trainer_token:
                return lock.request.trainer_name
        return None

    def _join_session(
        self, request: ConnectRequest, transport: SocketTransport, options: Options
    ) -> None:
        if holder := self._other_holder(request):
            raise RuntimeError(f"the server is held by {holder}, and takes one trainer at a time")
        self._end_session()
        self._transport, self._secret = transport, request.secret
        transport.name = f"the server {request.url}"
        with self._ending_session_on_failure():
            transport.connect({0: request.address})
            self._session = Session(transport, Layout(), self._loader, options)
            Coordinator(transport).to_first(self._scoring())

    def _scoring(self) -> Scoring:
        config = self.vllm_config
        quantizes_cache = config.cache_config.cache_dtype.startswith(("fp8", "int"))
        is_quantized = config.quant_config or quantizes_cache
        bits = 8 if is_quantized else 8 * config.model_config.dtype.itemsize
        return Scoring(bits, config.model_config.logprobs_mode.endswith("logits"))

    def start_weight_update(self) -> None:
        """Do nothing. The reload starts when the weights come, so the model works until then."""

    def receive_weights(self, request: UpdateRequest) -> None:
        self._has_received = False
        if self._session is None or request.secret != self._secret:
            raise RuntimeError("this trainer has no session here; another may have taken its place")
        with self._ending_session_on_failure():
            self._session.run(NO_WEIGHTS, NO_WEIGHTS, request.verify)
            # vLLM computes only between calls. Finishing the reload within this call means that
            # a successful update is never seen half done, whoever resumes the server meanwhile.
            self._loader.finish()
            self._has_received = True

    def finish_weight_update(self) -> None:
        if not self._has_received:
            raise RuntimeError("the weights have not all arrived")
        self._has_received = False

    def shutdown(self) -> None:
        self._end_session()
        self._lock_connections = []  # The connections close with their objects.

    def _end_session(self) -> None:
        if self._transport:
            self._transport.close()
        self._transport = self._session = None

    @contextlib.contextmanager
    def _ending_session_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._end_session()
            if not isinstance(error, ConnectionError) or isinstance(error, UnreachableError):
                raise
            logger.warning("The weight sync broke off: %s", error)
