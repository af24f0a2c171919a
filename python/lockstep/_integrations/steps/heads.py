"""What a loss asks of a model's head, and how those scores are computed on a packed batch."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from lockstep import PackedCollator, Targets, pack_step
from lockstep._data.batches.shares import add_share
from lockstep._data.settings import Layout
from lockstep._errors import InexactError, in_one_line
from lockstep._integrations.steps.calls import ModelCall, Role, unpackable
from lockstep._integrations.steps.images import Numbering, with_image_inputs
from lockstep._integrations.steps.samples import SAMPLE_COLUMN, Scores
from lockstep._model.head import score_targets
from lockstep._model.images.format import ImageFormat
from lockstep._model.images.table import ImageTable
from lockstep._model.info import ModelInfo
from lockstep._model.sandbox import as_in_training, call_model
from lockstep._model.segments import Indices
from lockstep._model.sizes import BatchSizes
from lockstep._model.targets import IGNORE_INDEX
from lockstep._upstream.attributes import temporarily

Batch = dict[str, Any]
Row = dict[str, Any]

# The sample on which a head is asked what it returns has this many tokens.
_PROBE_TOKENS = 8
# A model's loss counts as the cross-entropy of its logits within this relative difference. Both
# are computed in float32 from the same logits.
_LOSS_TOLERANCE = 1e-5


class Head(ABC):
    """One way in which a trainer's loss calls the model.

    Attributes:
        reference: The trainer's reference model, if it has one.
        scores_labels: Whether the scores depend only on the tokens that precede a label.
    """

    scores_labels = False

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._device = trainer, trainer.args.device
        self._model, self.reference = ModelInfo(trainer.model), getattr(trainer, "ref_model", None)
        self._image_format = ImageFormat.of(self._model) if self.scores_labels else None
        self._numbering: Numbering | None = None

    @contextlib.contextmanager
    def describing(self) -> Iterator[None]:
        """Surround calls of ``describe``, in all of which equal images then get one number."""
        args = self._trainer.args
        with temporarily(
            self, _numbering=Numbering(args.process_index, args.world_size, ImageTable())
        ):
            yield

    @abstractmethod
    def describe(self, role: Role, arguments: Mapping[str, Any]) -> ModelCall:
        """Read a call, or raise what ``ModelCall.of`` raises."""

    @abstractmethod
    def zeros(self, call: ModelCall) -> Scores:
        """Return scores of zero for a call."""

    @abstractmethod
    def output(self, call: ModelCall, scores: Scores, arguments: Mapping[str, Any]) -> Any:
        """Return what the model would return for a call that has these scores."""

    @abstractmethod
    def pack(
        self, rows: list[Row], sizes: BatchSizes, groups: Indices | None, **options: Any
    ) -> list[Batch]:
        """Return this rank's batches of some samples. All ranks must pass the same samples."""

    @abstractmethod
    def collate(self, rows: list[Row]) -> Batch:
        """Return one batch of some samples, in the layout that ``pack`` has chosen."""

    @abstractmethod
    def score(self, model: Any, call: ModelCall, batch: Batch, by_label: Scores) -> Scores:
        """Run a model on a packed batch, and return the scores of the batch's samples.

        Args:
            model: The model to call, with any wrapper such as DDP.
            call: Any of the calls that the samples belong to, which all ask for the same scores.
            batch: One of the batches of ``pack``.
            by_label: The batch's part of the calls' ``by_label``. The entry "log_probs", if there
                is one, is the gradient that the log-probabilities are expected to get.
        """

    def scoring_together(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which the model already has the hooks that ``score`` would add.

        A batch that adds hooks of its own cannot take turns with others on an offloaded model.
        """
        return contextlib.nullcontext()

    def computed_tokens(self, batch: Batch) -> int:
        """Return how many tokens the model's layers run on in a batch."""
        return int(batch["input_ids"].numel())

    def _describe(self, role: Role, arguments: Mapping[str, Any]) -> ModelCall:
        """Read a call, and make sure that its padding does not change its samples' outputs."""
        assert self._numbering
        call = ModelCall.of(role, arguments, self._numbering, self._image_format)
        if (limit := self._model.rope_limit) and call.shape[1] > limit:
            raise InexactError("the model chooses its rotary frequencies by a micro-batch's width")
        if call.is_left_padded and self._model.has_position_table:
            raise InexactError("left padding changes the positions that the model looks up")
        return call


class LabelHead(Head):
    """The head of a causal language model, which scores each label.

    Attributes:
        fields: What the loss reads of the trained model, beside the log-probabilities.
        temperature: The number by which the logits are divided.
    """

    scores_labels = True
    fields: tuple[str, ...] = ()
    temperature = 1.0
    _layout: Layout = "packed"

    def describe(self, role: Role, arguments: Mapping[str, Any]) -> ModelCall:
        if arguments.get("labels") is None:
            raise unpackable("the loss asks for the logits of a padded batch")
        return self._describe(role, arguments)

    def zeros(self, call: ModelCall) -> Scores:
        names = "log_probs", *self.fields_for(call.role)
        return {name: torch.zeros(len(call.label_indices), device=self._device) for name in names}

    def fields_for(self, role: Role) -> tuple[str, ...]:
        """Return what a call is asked for, beside the log-probabilities."""
        return () if role is Role.REFERENCE else self.fields

    def pack(
        self, rows: list[Row], sizes: BatchSizes, groups: Indices | None, **options: Any
    ) -> list[Batch]:
        # The check must run the same kernels as training.
        with self._trainer.accelerator.autocast():
            batches = pack_step(
                rows,
                sizes,
                model=[self._policy] if self.reference is None else [self._policy, self.reference],
                groups=groups,
                columns=[SAMPLE_COLUMN],
                device=self._device,
                fallback=False,
                **{"share_prefixes": True, **options},
            )
        self._layout = "padded" if "attention_mask" in batches[0] else "packed"
        return batches

    def collate(self, rows: list[Row]) -> Batch:
        collate = PackedCollator(
            columns=[SAMPLE_COLUMN], layout=self._layout, model=self._model.module
        )
        add_share(batch := collate(rows), torch.ones(()), False, len(rows))
        on_device: Batch = send_to_device(batch, self._device)
        return on_device

    def score(self, model: Any, call: ModelCall, batch: Batch, by_label: Scores) -> Scores:
        targets, is_label = Targets(batch), batch["labels"] != IGNORE_INDEX
        has_labels = is_label & (not batch["is_filler"])

        def by_target(values: Tensor) -> Tensor:
            column = values.new_zeros(*is_label.shape, *values.shape[1:], device=self._device)
            column[has_labels] = values.to(self._device)
            return targets.take(column)

        inputs = with_image_inputs(batch, self._device)
        del inputs["labels"], inputs[SAMPLE_COLUMN]
        given = {name: by_target(values) for name, values in by_label.items()}
        with self._trainer.accelerator.autocast():
            scores = self.score_targets(model, call.role, inputs, targets, given)
        return {
            name: targets.put(values.float().to(self._device))[has_labels]
            for name, values in scores.items()
        }

    def score_targets(
        self, model: Any, role: Role, inputs: Batch, targets: Targets, by_target: Scores
    ) -> Scores:
        """Run a model, and return scores that have an entry for each target."""
        scores: Scores = score_targets(
            model,
            inputs,
            targets,
            temperature=self.temperature,
            fields=self.fields_for(role),
            expected_gradient=by_target.get("log_probs"),
        )[0]
        return scores

    @property
    def _policy(self) -> Any:
        """The trained model, in the form in which it can run without a backward pass."""
        trainer = self._trainer
        return trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.model

    def probe(self, **options: Any) -> tuple[Tensor, Any]:
        """Return a short sample, and the model's output for it. All ranks must call this.

        Raises:
            InputError: If the model needs more than the tokens and their labels.
        """
        model = ModelInfo(self._policy)
        tokens = torch.arange(_PROBE_TOKENS, device=self._device)[None] % self._model.vocabulary
        with as_in_training(model), self._trainer.accelerator.autocast(), torch.no_grad():
            try:
                return tokens, call_model(model, {"input_ids": tokens, "labels": tokens, **options})
            except Exception as error:
                problem = f"the model fails on tokens and labels alone ({in_one_line(error)})"
                raise unpackable(problem) from error


class CrossEntropyHead(LabelHead):
    """The head as ``Trainer`` calls it, for the model's own loss.

    Raises:
        InputError: If the model's loss is anything but the cross-entropy of the next tokens.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        count = torch.tensor(2 * _PROBE_TOKENS, device=self._device)
        options = {"num_items_in_batch": count} if trainer.model_accepts_loss_kwargs else {}
        tokens, output = self.probe(**options)
        if not (isinstance(output, Mapping) and output.keys() >= {"loss", "logits"}):
            raise unpackable("the model returns no loss and logits by name")
        if any(name.endswith("_loss") for name in output):
            raise unpackable("the model adds an auxiliary loss of its own")
        logits = output["logits"][0, :-1].float()
        log_probs = -nn.functional.cross_entropy(
            logits, tokens[0, 1:].to(logits.device), reduction="none"
        )
        if not torch.isclose(
            self._loss(log_probs, options), output["loss"].to(logits), _LOSS_TOLERANCE
        ):
            raise unpackable("the model's loss is not the mean cross-entropy of its logits")

    def describe(self, role: Role, arguments: Mapping[str, Any]) -> ModelCall:
        return super().describe(role, {**arguments, "num_items_in_batch": None})

    def output(self, call: ModelCall, scores: Scores, arguments: Mapping[str, Any]) -> Any:
        return CausalLMOutput(loss=self._loss(scores["log_probs"], arguments))

    @staticmethod
    def _loss(log_probs: Tensor, arguments: Mapping[str, Any]) -> Any:
        count = arguments.get("num_items_in_batch")
        return -log_probs.sum() / torch.as_tensor(len(log_probs) if count is None else count).to(
            log_probs
        )
