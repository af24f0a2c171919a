"""Describes one call of a model by its samples, so that any rank can compute them."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from lockstep._errors import InexactError, InputError
from lockstep._integrations.steps.images import ImagesByNumber, Numbering, without_pixels
from lockstep._model.bounds import PACKING_KEYS
from lockstep._model.images.format import ImageFormat
from lockstep._model.images.image import is_image_input
from lockstep._model.segments import Indices
from lockstep._model.targets import IGNORE_INDEX
from lockstep._pack_model.arguments import BackboneCall, UnpackableError
from lockstep._pack_model.batch import CallersBatch

# The arguments that say where a call's samples are, and those that no score depends on.
_LAYOUT = {"input_ids", "attention_mask", "position_ids", *PACKING_KEYS}
_IGNORED = {"use_cache", "output_router_logits", "skip_logits"}


class Role(enum.Enum):
    """Which model a call is for, and whether the loss is differentiated through the call."""

    TRAINED = enum.auto()  # The model that is trained, with gradients.
    POLICY = enum.auto()  # The same model, without gradients.
    REFERENCE = enum.auto()  # The reference model, which never has gradients.


@dataclass(frozen=True)
class ModelCall:
    """One call of a model on a padded batch.

    Attributes:
        shape: The shape of the call's ``input_ids``.
        lengths: The length of each sample.
        tokens: The tokens of all samples, end to end, in which any images are marked.
        labels: The label of each of those tokens, or -100.
        label_indices: The index of each label in the flattened ``input_ids``.
        is_left_padded: Whether any sample follows padding.
        has_router_loss: Whether the call asks for a router's auxiliary loss.
        by_label: Further inputs that have a list of token ids for each label, on the CPU.
        images: The call's images, by the numbers that mark them.
        token_types: The value that each of the call's token types has at the tokens of images.
        copied_tokens: How many tokens ``_end_with_next_labels`` has added to the call's own.
    """

    role: Role
    shape: tuple[int, int]
    lengths: Indices
    tokens: Indices
    labels: Indices
    label_indices: Indices
    is_left_padded: bool
    has_router_loss: bool
    by_label: dict[str, Tensor] = field(default_factory=dict)
    images: ImagesByNumber = field(default_factory=dict)
    token_types: Mapping[str, int] = field(default_factory=dict)
    copied_tokens: int = 0

    @classmethod
    def of(
        cls,
        role: Role,
        arguments: Mapping[str, Any],
        numbering: Numbering,
        image_format: ImageFormat | None,
    ) -> "ModelCall":
        """Read a call from the keyword arguments that its head has no use of its own for.

        Raises:
            InputError: If the call has inputs that cannot be packed.
            InexactError: If the call's samples would get other scores in a packed batch.
        """
        given = {name: value for name, value in arguments.items() if value is not None}
        labels = given.pop("labels", None)
        others = sorted(given.keys() - _LAYOUT - _IGNORED)
        call = replace(BackboneCall.of(others, (), given), image_format=image_format)
        of_images = {*call.token_types, *filter(is_image_input, call.attachments)}
        if names := [name for name in others if not (image_format and name in of_images)]:
            raise unpackable(f"the samples have {names[0]}, which cannot be packed")
        batch = _read_batch(call, numbering)
        assert batch.tokens is not None
        is_real = batch.is_real
        tokens, images = numbering.of_call(batch.tokens[is_real])
        types = batch.images.token_types if batch.images else dict.fromkeys(call.token_types, 0)
        labels = np.full(is_real.shape, IGNORE_INDEX) if labels is None else _labels(labels, batch)
        has_router_loss = bool(given.get("output_router_logits"))
        lengths, tokens, own_labels = _end_with_next_labels(batch.lengths, tokens, labels[is_real])
        copied_tokens = len(tokens) - int(is_real.sum())
        if copied_tokens and (images or has_router_loss):
            raise InexactError("a label is predicted by another sample")
        return cls(
            role,
            (len(is_real), is_real.shape[1]),
            lengths,
            tokens.astype(np.int32),
            own_labels.astype(np.int32),
            np.flatnonzero(labels != IGNORE_INDEX),
            is_left_padded=bool(batch.last_left_padding.size),
            has_router_loss=has_router_loss,
            images=images,
            token_types=types,
            copied_tokens=copied_tokens,
        )

    def for_other_ranks(self) -> "ModelCall":
        """Return the call without the pixels of its images, which only some ranks will need."""
        return replace(self, images=without_pixels(self.images))


def unpackable(problem: str) -> InputError:
    """Return the error for a step that only the trainer's own micro-batches can take."""
    return InputError(problem, "leave out max_tokens", ["max_tokens"])


def _read_batch(call: BackboneCall, numbering: Numbering) -> CallersBatch:
    if not (call.is_readable and call.packs_ids):
        raise unpackable("the model is not called with one batch of input_ids")
    try:
        batch = CallersBatch.of(call, numbering.table)
    except UnpackableError as error:
        raise InexactError(f"a call of the model cannot be read: {error}") from None
    if batch.images and any(call.given[name].requires_grad for name in call.attachments):
        raise InexactError("the loss is differentiated by the pixels of an image")
    if batch.images and batch.given_positions is not None:
        raise InexactError("the position_ids replace the positions that the model gives to images")
    if batch.given_positions is not None:
        from_zero = np.arange(batch.lengths.sum()) - np.repeat(
            batch.lengths.cumsum() - batch.lengths, batch.lengths
        )
        if (batch.given_positions[batch.is_real] != from_zero).any():
            raise InexactError("the position_ids of a sample do not count from zero")
    return batch


def _labels(given: Any, batch: CallersBatch) -> Indices:
    """Return the labels that a causal model's loss reads, which are all but the first column."""
    if not isinstance(given, Tensor) or given.shape != batch.is_real.shape:
        raise unpackable("the labels do not line up with the input_ids")
    labels: Indices = given.cpu().numpy().copy()
    labels[:, 0] = IGNORE_INDEX
    if (labels[~(batch.is_real & np.roll(batch.is_real, 1, axis=1))] != IGNORE_INDEX).any():
        raise InexactError("a label is on padding, or is predicted by padding")
    return labels


def _end_with_next_labels(
    lengths: Indices, tokens: Indices, labels: Indices
) -> tuple[Indices, Indices, Indices]:
    """Move each label on a sample's first token to a copy of that token in the sample before.

    In a row that the trainer has packed, the last token of the sample before predicts that label.
    """
    starts = lengths.cumsum() - lengths
    is_moved = labels[starts] != IGNORE_INDEX
    moved = starts[is_moved]
    return (
        lengths + np.roll(is_moved, -1),
        np.insert(tokens, moved, tokens[moved]),
        np.insert(labels, moved + 1, IGNORE_INDEX),
    )
