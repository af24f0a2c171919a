"""How rows become a batch for a given model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lockstep._data.arrays import Ints, is_sequence
from lockstep._data.settings import Layout
from lockstep._errors import InputError
from lockstep._model.images.format import ImageFormat
from lockstep._model.info import ModelInfo
from lockstep._model.loss import Labels

# Arguments of models that are not data, or that every batch has anyway.
_NOT_COLUMNS = {
    *("input_ids", "attention_mask", "labels", "position_ids"),
    *("use_cache", "return_dict", "logits_to_keep", "num_items_in_batch"),
}
# What Trainer's collators take for a classifier's labels.
LABEL_NAMES: tuple[str, ...] = ("labels", "label", "label_ids")
# The names under which trainers mark the tokens to train on.
LOSS_MASKS = (
    *("completion_mask", "assistant_masks", "assistant_mask", "response_mask", "action_mask"),
    *("loss_mask", "loss_masks", "label_mask", "labels_mask"),
)


@dataclass(frozen=True)
class Vocabulary:
    """The number of tokens that a model knows, which catches another model's tokenizer."""

    model: str
    size: int

    @classmethod
    def of(cls, model: ModelInfo) -> "Vocabulary | None":
        """Return None if the size is unknown. A model with images has further ids of its own."""
        config = model.config
        if not getattr(config, "vocab_size", None) or hasattr(config, "vision_config"):
            return None
        return cls(model.name, max(config.vocab_size, model.vocabulary))

    def has_all(self, tokens: Ints) -> bool:
        return bool(tokens.max(initial=0) < self.size)

    def check(self, tokens: Ints, place: str) -> None:
        if not self.has_all(tokens):
            raise InputError(
                f"{place} has the token {tokens.max():,}, but {self.model} knows only "
                f"{self.size:,}",
                "use the model's own tokenizer, or call resize_token_embeddings",
            )


@dataclass(frozen=True)
class Format:
    """What a model and a collator expect of rows.

    The defaults are for a causal language model of which nothing else is known.

    Attributes:
        has_labels: Whether the rows themselves choose the tokens to train on.
        vocabulary: The tokens that rows may have, if those are to be checked.
        kept: The columns that the collator adds to a batch, or None if the collator is the user's.
        inputs: Further columns that the model takes, or None if there is no model to ask.
        use_cache: Whether the model has a cache to turn off.
        label_names: The columns by which to tell the kind of labels, if the model does not.
        unused: Columns that are known to be no part of training.
        ignored: Columns that the user has asked to leave out, whatever they hold.
        images: What the model expects of images, if it takes any.
    """

    layout: Layout = "packed"
    align: int = 1
    labels: Labels = Labels.NEXT
    has_labels: bool = False
    vocabulary: Vocabulary | None = None
    kept: tuple[str, ...] | None = ()
    pad_token_id: int = 0
    inputs: frozenset[str] | None = None
    use_cache: bool = True
    label_names: tuple[str, ...] = ()
    unused: frozenset[str] = frozenset()
    ignored: frozenset[str] = frozenset()
    images: ImageFormat | None = None

    @classmethod
    def of(cls, model: ModelInfo) -> "Format":
        """Return the format for a model. Only rows can tell what some models' labels are."""
        labels, names = Labels.NEXT if model.causal else Labels.SAMPLE, LABEL_NAMES
        if model.core is None:
            names = LABEL_NAMES[:1]
        elif model.core.can_generate():
            labels, names = Labels.TARGET if model.encoder_decoder else Labels.NEXT, ()
        return cls(
            labels=labels,
            pad_token_id=model.pad_token_id,
            inputs=model.inputs - _NOT_COLUMNS,
            use_cache="use_cache" in model.inputs or (model.causal and model.takes_kwargs),
            label_names=names,
            images=ImageFormat.of(model),
        )

    def for_rows(self, rows: Sequence[Any]) -> "Format":
        """Settle the kind of labels, given some rows as the user stored them."""
        mappings = [row for row in rows if isinstance(row, Mapping)]
        by_token = [
            _length(row[name]) == _length(row.get("input_ids"))
            for row in mappings
            for name in self.label_names
            if name in row
        ]
        labels = self.labels
        if not all(by_token):
            labels = Labels.SAMPLE
        elif by_token and labels is Labels.SAMPLE:
            labels = Labels.TOKEN
        has_labels = any(name in row for row in mappings for name in ("labels", *LOSS_MASKS))
        return replace(self, labels=labels, has_labels=has_labels)

    def changed(self, **fields: Any) -> "Format":
        """Return the format with other fields. This is quick if they are the same, as is usual."""
        return self if fields.items() <= vars(self).items() else replace(self, **fields)

    def takes(self, column: str) -> bool:
        return self.inputs is not None and column in self.inputs


def _length(value: Any) -> int | None:
    return len(value) if is_sequence(value) else None
