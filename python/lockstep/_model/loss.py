"""Makes a model's loss the batch's share of its step's loss.

Models disagree on ``num_items_in_batch``: some divide by it, some drop it, and most add an
auxiliary loss that is a mean whatever it says. But told the batch's own count, all return the
batch's mean. So they are told that, and the result is weighed here.
"""

import enum
import threading
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, quick to import

from lockstep._model.attention.masks import LayoutMask
from lockstep._model.info import ModelInfo
from lockstep._model.segments import SEGMENT_KEYS, Segments, segments_of
from lockstep._model.targets import IGNORE_INDEX as IGNORE_INDEX
from lockstep._model.targets import Targets

# Keys that are for the training loop. The first also marks a batch as the loader's.
LOOP_KEYS = ("loss_share", "is_filler", "num_samples_in_step")
# Keys that say where the samples of a packed batch lie.
PACKING_KEYS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_OPTIONAL_KEYS = (
    *PACKING_KEYS,
    "position_ids",
    "attention_mask",
    "use_cache",
    "num_items_in_batch",
    "labels",
)


class Labels(enum.Enum):
    """What a label belongs to, and so what a loss is the mean over."""

    NEXT = enum.auto()  # a token, and is predicted from those before
    TOKEN = enum.auto()  # a token, in place
    TARGET = enum.auto()  # a token of a second sequence, which a decoder predicts
    SAMPLE = enum.auto()  # the whole sample, or there are no labels

    @property
    def by_token(self) -> bool:
        """Whether there is a label for each token of the input."""
        return self in (Labels.NEXT, Labels.TOKEN)

    def count(self, batch: Mapping[str, Any]) -> Tensor:
        """Count the terms of a batch's loss."""
        if batch.get("labels") is None:
            return torch.tensor(len(batch["input_ids"]))
        labels = torch.as_tensor(batch["labels"])
        if self is Labels.NEXT:
            labels = labels[..., 1:]
        elif self is Labels.SAMPLE and (labels.is_floating_point() or labels.ndim > 1):
            return torch.tensor(len(labels))
        return (labels != IGNORE_INDEX).sum()


class LossShare:
    """The hooks on a model. They are methods, so that a copy of the model has its own."""

    def __init__(self, model: ModelInfo) -> None:
        self.labels = Labels.NEXT
        self.shifts_labels = False  # for the decoders that leave it to their caller, as BART's does
        self._unwanted = set() if model.takes_any else set(_OPTIONAL_KEYS) - model.inputs
        self._shares: dict[int, Tensor] = {}  # of the call that each thread is in

    @classmethod
    def of(cls, model: ModelInfo) -> "LossShare":
        """Return the model's hooks, installing them if it has none."""
        module = model.module
        if "_lockstep_loss" not in vars(module):
            hooks = vars(module)["_lockstep_loss"] = cls(model)
            module.register_forward_pre_hook(hooks._before, with_kwargs=True)
            module.register_forward_hook(hooks._after)
        found: LossShare = vars(module)["_lockstep_loss"]
        return found

    # torch.compile traces these two, so that they cost an ordinary call no graph break. It must
    # not trace what they call: under torch 2.6 the change to the output would be lost.

    def _before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._shares or "loss_share" in kwargs:
            return self._begin(args, kwargs)
        return None

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._weighed(output) if self._shares else None

    @_disable_dynamo
    def _begin(self, args: Any, kwargs: dict[str, Any]) -> Any:
        self._shares.pop(threading.get_ident(), None)  # from a call that failed
        if "loss_share" not in kwargs:
            return None
        inputs, share = self._as_own_step(args, kwargs)
        if share is not None:
            self._shares[threading.get_ident()] = share
        return args, inputs

    def _as_own_step(
        self, args: Any, kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], Tensor | None]:
        """Return the inputs that give the batch's mean loss, and the weight of that mean."""
        inputs = {name: value for name, value in kwargs.items() if name not in LOOP_KEYS}
        if "cu_seq_lens_q" not in inputs and inputs.get("attention_mask") is not None:
            inputs.pop("seq_idx", None)  # to some kernels it would announce a packed batch

        labels, total = inputs.get("labels"), inputs.get("num_items_in_batch")
        mask, share = inputs.get("attention_mask"), None
        segments = mask.row.samples if isinstance(mask, LayoutMask) else segments_of(inputs)
        if isinstance(segments, Segments):
            if labels is not None:
                count = _label_segments(inputs, segments)
                inputs["num_items_in_batch"] = count.clamp(min=1)
                share = None if total is None else count / total
            return inputs, share
        if total is not None and (labels is not None or self.labels is Labels.SAMPLE):
            # Counted here, since the loop may have changed the labels.
            count = self.labels.count({"input_ids": args[0], **inputs} if args else inputs)
            share = count / total * (kwargs["loss_share"] > 0)
            if labels is not None:
                # A mean over nothing is NaN, which no weight would remove. Any class will do.
                inputs["labels"] = labels.masked_fill((count == 0).to(labels.device), 0)
                count = self.labels.count(inputs)
            inputs["num_items_in_batch"] = count.clamp(min=1)
        if self.shifts_labels and labels is not None:
            inputs["labels"] = nn.functional.pad(
                inputs["labels"][:, 1:], (0, 1), value=IGNORE_INDEX
            )
        return {name: value for name, value in inputs.items() if name not in self._unwanted}, share

    @_disable_dynamo
    def _weighed(self, output: Any) -> Any:
        share = self._shares.pop(threading.get_ident(), None)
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
    """Put what the batch's tokens predict in place of its samples' labels, and count that."""
    if "shift_labels" in inputs:  # the caller has done so
        return torch.count_nonzero(inputs["shift_labels"] != IGNORE_INDEX)
    targets = Targets({**inputs, SEGMENT_KEYS[0]: segments})
    labels = targets.labels.new_full((1, int(segments.queries.bounds[-1])), IGNORE_INDEX)
    if segments.shares:
        # Liger's forward pass calls the model's loss_function only if it keeps the logits.
        inputs.update(labels=labels, lockstep_targets=targets, skip_logits=False)
    else:
        shifted = labels.index_copy(1, targets.places, targets.labels[None])
        inputs.update(labels=labels, shift_labels=shifted)
    return labels.new_tensor(len(targets.labels))


class SharedTokenLoss:
    """Takes the place of a model's ``loss_function``, since a shared token has many labels."""

    def __init__(self, own: Callable[..., Tensor]) -> None:
        self.own = own

    @staticmethod
    def can_replace(model: ModelInfo) -> bool:
        """Report whether the model's loss is the plain cross-entropy."""
        from transformers.loss.loss_utils import ForCausalLMLoss

        own = model.core.loss_function
        return own is ForCausalLMLoss or isinstance(own, SharedTokenLoss)

    @classmethod
    def install(cls, model: ModelInfo) -> None:
        if not isinstance(model.core.loss_function, cls):
            model.core.loss_function = cls(model.core.loss_function)

    def __call__(
        self, *args: Any, lockstep_targets: Targets | None = None, **kwargs: Any
    ) -> Tensor:
        if lockstep_targets is None:
            return self.own(*args, **kwargs)
        logits: Tensor = args[0] if args else kwargs["logits"]
        places, targets = (
            i.to(logits.device) for i in (lockstep_targets.places, lockstep_targets.labels)
        )
        return -logits[0].float().log_softmax(-1)[places, targets].sum() / max(len(places), 1)


def loss_of(output: Any) -> Tensor | None:
    """Find the loss in what a model returned."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = getattr(output, "loss", output[0] if isinstance(output, tuple) else output)
    return loss if isinstance(loss, Tensor) and loss.ndim == 0 else None
