"""How rows become a batch for a given model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from lockstep._data.arrays import is_sequence
from lockstep._model.info import ModelInfo
from lockstep._model.loss import Labels

Layout = Literal["packed", "padded"]

# Arguments of models that are not data, or that every batch has anyway.
_NOT_COLUMNS = {
    *("input_ids", "attention_mask", "labels", "position_ids"),
    *("use_cache", "return_dict", "logits_to_keep", "num_items_in_batch"),
}
# What Trainer's collators take for a classifier's labels.
LABEL_NAMES: tuple[str, ...] = ("labels", "label", "label_ids")


@dataclass(frozen=True)
class Format:
    """The defaults are for a causal language model of which nothing else is known.

    Attributes:
        inputs: Further columns that the model takes, or None if there is no model to ask.
        use_cache: Whether the model has a cache to turn off.
        label_names: The columns by which to tell the kind of labels, if the model does not.
        unused: Columns that are known to be no part of training.
        ignored: Columns that the user has asked to leave out, whatever they hold.
    """

    layout: Layout = "packed"
    align: int = 1
    labels: Labels = Labels.NEXT
    pad_token_id: int = 0
    inputs: frozenset[str] | None = None
    use_cache: bool = True
    label_names: tuple[str, ...] = ()
    unused: frozenset[str] = frozenset()
    ignored: frozenset[str] = frozenset()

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
            use_cache="use_cache" in model.inputs or (model.causal and model.takes_any),
            label_names=names,
        )

    def for_rows(self, rows: Sequence[Any]) -> "Format":
        """Settle the kind of labels, given some rows as the user stored them."""
        by_token = [
            _length(row[name]) == _length(row.get("input_ids"))
            for row in rows
            for name in self.label_names
            if isinstance(row, Mapping) and name in row
        ]
        if not all(by_token):
            return replace(self, labels=Labels.SAMPLE)
        if by_token and self.labels is Labels.SAMPLE:
            return replace(self, labels=Labels.TOKEN)
        return self

    def takes(self, column: str) -> bool:
        return self.inputs is not None and column in self.inputs


def format_for(models: list[ModelInfo], rows: Sequence[Any], ignored: Iterable[str]) -> Format:
    format = Format.of(models[0]).for_rows(rows) if models else Format()
    return replace(format, ignored=frozenset(ignored))


def _length(value: Any) -> int | None:
    return len(value) if is_sequence(value) else None
