"""A vLLM worker's side of a sync: it joins the trainer's session as one more rank.

A worker that loses its peers still answers the request, which tells the trainer that this server is
not to blame.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer import base

from lockstep._weightsync.layout import Layout
from lockstep._weightsync.link import gather
from lockstep._weightsync.session import NOTHING, Options, Session
from lockstep._weightsync.transport.sockets import Sockets, UnreachableError
from lockstep._weightsync.vllm import HELD_BY, PROTOCOL
from lockstep._weightsync.vllm.logprobs import Scoring
from lockstep._weightsync.vllm.reload import Reload, logger, require_weights_awake


@dataclass
class Invitation(base.WeightTransferInitInfo):  # type: ignore[misc]
    """Asks the workers to connect to a trainer: for a session, or without options for a claim."""

    protocol: int
    url: str  # of this server
    trainer_token: str
    trainer_name: str
    address: tuple[str, int]
    secret: str
    first_rank: int  # of this server's workers
    ranks: int
    timeout: float
    options: list[Any] | None = None


@dataclass
class Update(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    secret: str
    verify: bool


class Engine(base.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls, update_info_cls = Invitation, Update
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loader = Reload(self.model, self.vllm_config)
        self._sockets: Sockets | None = None
        self._session: Session | None = None
        self._secret, self._received = "", False
        self._claims: list[tuple[Invitation, Sockets]] = []  # all of one trainer

    def parse_init_info(self, init_dict: dict[str, Any]) -> Any:
        if (theirs := init_dict.get("protocol")) != PROTOCOL:
            raise ValueError(
                f"the trainer speaks protocol {theirs} of Lockstep, and the server {PROTOCOL}; "
                "install the same release on both"
            )
        return super().parse_init_info(init_dict)

    def init_transfer_engine(self, invitation: Invitation) -> None:
        self._refuse_second_trainer(invitation)
        parallel = self.parallel_config
        place = parallel.data_parallel_index * parallel.world_size + parallel.rank
        rank = invitation.first_rank + place
        sockets = Sockets(rank, invitation.ranks, invitation.secret, invitation.timeout)
        if invitation.options is None:
            # Each run begins with a claim, so a refusal here leaves the server untouched.
            require_weights_awake()
            sockets.connect({0: invitation.address})
            self._claims.append((invitation, sockets))
            return

        self._leave()
        self._sockets, self._secret = sockets, invitation.secret
        sockets.title = f"the server {invitation.url}"
        with self._leaving_on_failure():
            sockets.connect({0: invitation.address})
            options = Options(*invitation.options)
            self._session = Session(sockets, Layout(), self._loader, options)
            gather(sockets, self._scoring())

    def _refuse_second_trainer(self, invitation: Invitation) -> None:
        self._claims = [(claim, sockets) for claim, sockets in self._claims if sockets.intact]
        for claim, _ in self._claims:
            if claim.trainer_token != invitation.trainer_token:
                raise RuntimeError(f"{HELD_BY}{claim.trainer_name}; it takes one trainer at a time")

    def _scoring(self) -> Scoring:
        config = self.vllm_config
        quantized = config.quant_config or config.cache_config.cache_dtype.startswith(
            ("fp8", "int")
        )
        bits = 8 if quantized else 8 * config.model_config.dtype.itemsize
        return Scoring(bits, config.model_config.logprobs_mode.endswith("logits"))

    def start_weight_update(self) -> None:
        """The reload begins when the weights come, so until then the model stays whole."""

    def receive_weights(self, update: Update) -> None:
        self._received = False
        if self._session is None or update.secret != self._secret:
            raise RuntimeError("this trainer has no session here; another may have taken its place")
        with self._leaving_on_failure():
            self._session.run(NOTHING, NOTHING, update.verify)
            # vLLM computes only between calls, so finishing here means that it never sees a model
            # in the middle of a sound update, whoever resumes it or puts it to sleep.
            self._loader.finish()
            self._received = True

    def finish_weight_update(self) -> None:
        if not self._received:
            raise RuntimeError("the weights have not all arrived")
        self._received = False

    def shutdown(self) -> None:
        self._leave()
        self._claims = []  # The connections close with their objects.

    def _leave(self) -> None:
        if self._sockets:
            self._sockets.close()
        self._sockets = self._session = None

    @contextlib.contextmanager
    def _leaving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._leave()
            if not isinstance(error, ConnectionError) or isinstance(error, UnreachableError):
                raise
            logger.warning("The weight sync broke off: %s", error)
