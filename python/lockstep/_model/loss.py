"""Scales a model's loss so that the losses of a step's batches add up to the step's mean loss.

Models treat ``num_items_in_batch`` differently. Some divide by it and some ignore it, and most add
an auxiliary loss that is a mean in either case. But if that argument is the batch's own number of
labels, every model returns the batch's mean loss. The hooks here therefore pass that number, and
multiply the resulting loss by the batch's share of the step's labels. They also make the head
return lazy logits, so that the model's own loss is computed in tiles.
"""

import enum
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep._model.attention.masks import LayoutMask
from lockstep._model.bounds import PACKING_KEYS
from lockstep._model.call_state import CallState
from lockstep._model.compiling import not_compiled
from lockstep._model.head.fields import Request
from lockstep._model.head.hooks import allow_lazy_calls, begin_lazy_call
from lockstep._model.head.scoring import score_rows
from lockstep._model.info import ModelInfo
from lockstep._model.segments import SEGMENT_KEYS, Segments, intact_segments_in
from lockstep._model.targets import IGNORE_INDEX as IGNORE_INDEX
from lockstep._model.targets import Targets

# The keys of a batch that are meant for the training loop, and not for the model. The hooks
# recognize a batch from Lockstep's loader by the first of them.
LOOP_KEYS = ("loss_share", "is_filler", "num_samples_in_step")
# The keys that are left out of a call if the model's forward method cannot take them.
_OPTIONAL_KEYS = (
    *PACKING_KEYS,
    "position_ids",
    "attention_mask",
    "use_cache",
    "num_items_in_batch",
    "labels",
)


class Labels(enum.Enum):
    """What a model's labels belong to, which decides what its loss is the mean over."""

    NEXT = enum.auto()  # Each token has a label, which the tokens before it predict.
    TOKEN = enum.auto()  # Each token has a label, which the token's own output predicts.
    TARGET = enum.auto()  # The labels are a second sequence, which a decoder predicts.
    SAMPLE = enum.auto()  # The whole sample has one label, or there are no labels.

    @property
    def by_token(self) -> bool:
        """Whether there is a label for each token of the input."""
        return self in (Labels.NEXT, Labels.TOKEN)

    def count(self, batch: Mapping[str, Any]) -> Tensor:
        """Return the number of terms that a batch's loss is the mean of."""
        if batch.get("labels") is None:
            return torch.tensor(len(batch["input_ids"]))
        labels = torch.as_tensor(batch["labels"])
        if self is Labels.NEXT:
            labels = labels[..., 1:]
        elif self is Labels.SAMPLE and (labels.is_floating_point() or labels.ndim > 1):
            return torch.tensor(len(labels))
        return (labels != IGNORE_INDEX).sum()


class _PendingLoss(NamedTuple):
    """What the hook after a model has to do about the loss.

    Attributes:
        share: The factor for the batch's mean loss, if there is one.
        targets: The labels to score, if the model was not given them.
    """

    share: Tensor | None
    targets: Targets | None = None


class LossHooks:
    """The hooks that scale a model's loss. They are methods, so a copy of the model has its own.

    Attributes:
        labels: What the model's labels belong to.
        shifts_labels: Whether the hooks shift the labels by one token. Some decoders, such as
            BART's, leave that to their caller.
        scores_segments: Whether the hooks compute the loss of a batch with shared or split samples
            from the model's logits. That is for models that do not call their ``loss_function``.
    """

    def __init__(self, model: ModelInfo) -> None:
        self.labels = Labels.NEXT
        self.shifts_labels = self.scores_segments = False
        self._unwanted = set() if model.takes_kwargs else set(_OPTIONAL_KEYS) - model.inputs
        # This cannot travel in the call's arguments, because the model would receive it.
        self._pending = CallState[_PendingLoss]()

    @classmethod
    def of(cls, model: ModelInfo) -> "LossHooks":
        """Return the model's hooks, and install them if it has none."""
        module = model.module
        if "_lockstep_loss" not in vars(module):
            hooks = vars(module)["_lockstep_loss"] = cls(model)
            module.register_forward_pre_hook(hooks._before, with_kwargs=True)
            module.register_forward_hook(hooks._after)
            allow_lazy_calls(module)
        found: LossHooks = vars(module)["_lockstep_loss"]
        return found

    # torch.compile traces these two hooks, so they add no graph break to an ordinary call. It must
    # not trace the methods that they call, because torch 2.6 would lose the change to the output.

    def _before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._pending.in_use or "loss_share" in kwargs:
            return self._begin_call(module, args, kwargs)
        return None

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._finish_loss(output) if self._pending.in_use else None

    @not_compiled
    def _begin_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self._pending.take()  # An earlier call that failed or was interrupted has left its value.
        if "loss_share" not in kwargs:
            return None
        inputs, pending = self._inputs_and_rest(args, kwargs)
        if pending.share is not None or pending.targets:
            self._pending.put(pending)
        begin_lazy_call(module)
        return args, {name: value for name, value in inputs.items() if name not in self._unwanted}

    def _inputs_and_rest(
        self, args: Any, kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], _PendingLoss]:
        """Return the inputs that give the batch's mean loss, and what is to be done afterwards."""
        inputs = {name: value for name, value in kwargs.items() if name not in LOOP_KEYS}
        if "cu_seq_lens_q" not in inputs and inputs.get("attention_mask") is not None:
            inputs.pop("seq_idx", None)  # Some kernels would take this padded batch for packed.

        labels, total = inputs.get("labels"), inputs.get("num_items_in_batch")
        mask, share = inputs.get("attention_mask"), None
        segments = mask.row.samples if isinstance(mask, LayoutMask) else intact_segments_in(inputs)
        if isinstance(segments, Segments):
            return inputs, _PendingLoss(None) if labels is None else self._label(inputs, segments)
        if total is not None and (labels is not None or self.labels is Labels.SAMPLE):
            # The labels are counted again here, because the training loop may have changed them.
            count = self.labels.count({"input_ids": args[0], **inputs} if args else inputs)
            share = count / total * (kwargs["loss_share"] > 0)
            if labels is not None:
                # The mean over no labels is NaN, which a share of 0 would not remove. A batch
                # without labels therefore gets the label 0 everywhere.
                inputs["labels"] = labels.masked_fill((count == 0).to(labels.device), 0)
                count = self.labels.count(inputs)
            inputs["num_items_in_batch"] = count.clamp(min=1)
        if self.shifts_labels and labels is not None:
            inputs["labels"] = nn.functional.pad(
                inputs["labels"][:, 1:], (0, 1), value=IGNORE_INDEX
            )
        return inputs, _PendingLoss(share)

    def _label(self, inputs: dict[str, Any], segments: Segments) -> _PendingLoss:
        """Prepare, in place, the labels of a batch with shared or split samples."""
        total, targets = inputs.get("num_items_in_batch"), None
        if self.scores_segments and "shift_labels" not in inputs:
            targets = Targets({**inputs, SEGMENT_KEYS[0]: segments})
            count = inputs.pop("labels").new_tensor(len(targets.labels))
        else:
            count = _label_segments(inputs, segments)
        inputs["num_items_in_batch"] = count.clamp(min=1)
        return _PendingLoss(None if total is None else count / total, targets)

    @not_compiled
    def _finish_loss(self, output: Any) -> Any:
        share, targets = self._pending.take() or _PendingLoss(None)
        if targets:
            mean = _mean_loss(output[0], targets)
            mean = mean if share is None else mean * share.to(mean.device)
            return (mean, *output) if isinstance(output, tuple) else replace(output, loss=mean)
        if share is None or (loss := loss_of(output)) is None:
            return None
        loss = loss * share.to(loss.device)
        if isinstance(output, Tensor):
            return loss
        if isinstance(output, tuple):
            return output._replace(loss=loss) if hasattr(output, "loss") else (loss, *output[1:])  # type: ignore[attr-defined]
        if isinstance(output, MutableMapping):
            output["loss"] = loss
        else:
            output.loss = loss
        return output


def _label_segments(inputs: dict[str, Any], segments: Segments) -> Tensor:
    """Replace the labels of a batch's samples by the labels that its computed tokens predict.

    This changes ``inputs`` in place, and returns the number of those labels.
    """
    if "shift_labels" in inputs:  # The caller has replaced them already.
        return torch.count_nonzero(inputs["shift_labels"] != IGNORE_INDEX)
    targets = Targets({**inputs, SEGMENT_KEYS[0]: segments})
    labels = targets.labels.new_full((1, int(segments.bounds.offsets[-1])), IGNORE_INDEX)
    if segments.shares:
        # Liger's forward pass calls the model's loss_function only if it keeps the logits.
        inputs.update(labels=labels, lockstep_targets=targets, skip_logits=False)
    else:
        shifted = labels.index_copy(1, targets.places, targets.labels[None])
        inputs.update(labels=labels, shift_labels=shifted)
    return labels.new_tensor(len(targets.labels))


class SharedTokenLoss:
    """Replaces a model's ``loss_function``, because a shared token may predict several labels.

    A call without shared tokens goes to the original function.
    """

    def __init__(self, original: Callable[..., Tensor]) -> None:
        self.original = original

    @staticmethod
    def can_replace(model: ModelInfo) -> bool:
        """Report whether the model's loss is the plain cross-entropy, which this class computes."""
        from transformers.loss.loss_utils import ForCausalLMLoss

        current = model.core.loss_function
        return current is ForCausalLMLoss or isinstance(current, SharedTokenLoss)

    @classmethod
    def install(cls, model: ModelInfo) -> None:
        if not isinstance(model.core.loss_function, cls):
            model.core.loss_function = cls(model.core.loss_function)

    def __call__(
        self, *args: Any, lockstep_targets: Targets | None = None, **kwargs: Any
    ) -> Tensor:
        if lockstep_targets is None:
            return self.original(*args, **kwargs)
        return _mean_loss(args[0] if args else kwargs["logits"], lockstep_targets)


@not_compiled
def _mean_loss(logits: Tensor, targets: Targets) -> Tensor:
    """Return the mean cross-entropy of some targets, given the logits of their packed row."""
    places, labels = targets.places, targets.labels
    scores = score_rows(logits[0].float(), places, labels, Request(), torch.ones_like(labels))
    return -scores["log_probs"].sum() / max(len(labels), 1)


def loss_of(output: Any) -> Tensor | None:
    """Return the loss in a model's output, or None if the output has no scalar loss."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = getattr(output, "loss", output[0] if isinstance(output, tuple) else output)
    return loss if isinstance(loss, Tensor) and loss.ndim == 0 else None
