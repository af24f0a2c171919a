"""Runs a model on the batches of a check, and picks out each sample's outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.bounds import PACKING_KEYS
from lockstep._model.check.compare import SPAN_TOKENS, UnreadableError
from lockstep._model.check.conditions import Conditions, MeasuredLoss
from lockstep._model.info import ModelInfo
from lockstep._model.loss import IGNORE_INDEX, Labels, loss_of
from lockstep._model.sandbox import call_model

Row = dict[str, Any]
Batch = dict[str, Any]
Collate = Callable[[list[Row]], Any]

# Of a long sample, only this many spans of tokens are compared, from its start to its end.
_COMPARED_SPANS = 4
# Of each token's logits, only this many are compared. They are plenty to tell two outputs apart.
_COMPARED_FEATURES = 4096
# A model is taken not to shift its labels if its loss is this many times closer to the loss of
# unshifted labels than to the loss of shifted ones.
_CLOSER_TO_UNSHIFTED = 100


@dataclass(frozen=True)
class SampleLocation:
    """Where a sample lies in a batch: in columns ``start:stop`` of one row.

    Attributes:
        scattered: If the sample lies in segments, the real column of each of those columns.
    """

    row: int
    start: int
    stop: int
    scattered: Tensor | None = None

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def compared_columns(self) -> Tensor:
        """The columns of the tokens whose outputs are compared."""
        if self.size <= _COMPARED_SPANS * SPAN_TOKENS:
            columns = torch.arange(self.start, self.stop)
        else:
            firsts = torch.linspace(self.start, self.stop - SPAN_TOKENS, _COMPARED_SPANS).long()
            columns = (firsts[:, None] + torch.arange(SPAN_TOKENS)).flatten()
        return columns if self.scattered is None else self.scattered[columns]


class BatchRunner:
    """Collates rows, and runs a model on the batches under a check's conditions.

    Args:
        from_loader: Whether to mark each batch as the loader's, so that Lockstep's hooks act on it.

    Attributes:
        has_other_losses: Whether the output of the last call of ``loss`` had an auxiliary loss,
            such as a router's.
    """

    def __init__(
        self, model: ModelInfo, collate: Collate, labels: Labels, from_loader: bool
    ) -> None:
        self.model, self.labels = model, labels
        self.conditions = Conditions(model, model.weight.device)
        self.has_other_losses = False
        self._collate = collate
        self._mark = {"loss_share": torch.tensor(1.0)} if from_loader else {}

    def collate(self, rows: Sequence[Row], packed: bool) -> tuple[Batch, list[SampleLocation]]:
        """Return a batch of some rows, and where each of them lies in the batch."""
        batch = self._collate([dict(row) for row in rows])
        tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not isinstance(tokens, Tensor) or tokens.ndim != 2:
            raise UnreadableError("collate_fn does not return input_ids of two dimensions")
        if len(tokens) != (1 if packed else len(rows)):
            layout = "in one packed row" if packed else "each in a row of its own"
            raise UnreadableError(f"collate_fn does not put the samples {layout}")

        locations = _locate(batch, [len(row["input_ids"]) for row in rows], packed)
        if self._mark and not self.model.takes_kwargs:
            # The user's loop must remove the keys that such a model cannot take.
            needed = {"input_ids", "labels", *self.model.inputs}
            return {name: value for name, value in batch.items() if name in needed}, locations
        return dict(batch), locations

    def alone(self, row: Row, batch: Batch, location: SampleLocation, packed: bool) -> Batch:
        """Return an ordinary batch that holds only one of another batch's samples."""
        single, (own,) = self.collate([row], packed)
        shape = single["input_ids"].shape
        for name, value in single.items():
            if name == "labels" and not self.labels.by_token:
                continue
            if name in ("input_ids", "labels"):  # A collator may mask these at random.
                single[name] = batch[name][location.row, None, location.start : location.stop]
            elif isinstance(value, Tensor) and value.shape == shape and "decoder" not in name:
                single[name] = value[:, own.start : own.start + location.size]
        if self.model.core is None:  # The user's own attention may need the boundaries.
            return single
        unneeded = {*PACKING_KEYS, "position_ids"} - row.keys() if packed else set()
        return _without(single, *unneeded)

    def outputs(self, batch: Batch, locations: Sequence[SampleLocation]) -> list[Tensor]:
        """Run a batch, and return some outputs of each sample in the shape [tokens, features]."""
        inputs = {**batch, **self._mark}
        if self.model.core is None:
            inputs["num_items_in_batch"] = torch.tensor(1)
            inputs = inputs if self._mark else _without(inputs, "labels", "num_items_in_batch")
        elif not self.model.encoder_decoder:
            inputs = _without(inputs, "labels")

        # The columns count from the end, because prompt tuning adds tokens at the start.
        columns = [each.compared_columns - batch["input_ids"].shape[1] for each in locations]
        if "logits_to_keep" in self.model.inputs and self.labels is Labels.NEXT:
            kept, among_kept = torch.cat(columns).unique(return_inverse=True)
            values = _logits_or_states(self._call({**inputs, "logits_to_keep": kept}))
            if values.shape[1] == len(kept):
                columns = list(among_kept.split([len(each) for each in columns]))
        else:
            values = _logits_or_states(self._call(inputs))

        if values.ndim < 3:  # The model has one output for each row, as a classifier does.
            if len(values) < len(batch["input_ids"]) or len(locations) > len(values):
                raise UnreadableError("it takes a packed batch for one sample")
            picked = [values[each.row].reshape(1, -1) for each in locations]
        elif self.model.encoder_decoder:
            picked = [values[each.row, :SPAN_TOKENS] for each in locations]
        else:
            picked = [values[each.row, own] for each, own in zip(locations, columns, strict=True)]
        # The copies let go of the logits that are not compared. Lazy logits are computed only here.
        compared = (value.flatten(1)[:, :_COMPARED_FEATURES] for value in picked)
        return [value.as_subclass(Tensor).to("cpu", torch.float32, copy=True) for value in compared]

    def loss(self, batch: Batch, total: int | None) -> MeasuredLoss | None:
        """Return a batch's loss in a step that has ``total`` labels, or else its mean loss."""
        if total is None and self.model.core is None:
            total = int(self.labels.count(batch))

        def compute() -> Tensor | None:
            count = {} if total is None else {"num_items_in_batch": torch.tensor(total)}
            output = self._call({**batch, **self._mark, **count})
            names = output if isinstance(output, Mapping) else ()
            self.has_other_losses = any(name.endswith("_loss") for name in names)
            return loss_of(output)

        return self.conditions.measure(compute)

    def leaves_labels_unshifted(self, single: Batch) -> bool:
        """Report whether the loss scores each label by its own token's logits.

        A causal language model must score it by the logits of the token before.
        """
        labels = single["labels"][0]
        output = self._call({**single, **self._mark})
        logits = output.get("logits") if isinstance(output, Mapping) else None
        if (loss := loss_of(output)) is None or logits is None or logits.shape[1] != len(labels):
            return False
        if loss.element_size() == 2:  # Such a loss is too coarse for the comparison below.
            return self._scores_first_label(single, logits[0, 0].as_subclass(Tensor).float())
        if labels.max() >= logits.shape[-1]:  # Tensor parallelism may shard the vocabulary.
            return False
        logits, labels = logits[0].float(), labels.to(logits.device)
        unshifted = nn.functional.cross_entropy(logits, labels)
        shifted = nn.functional.cross_entropy(logits[:-1], labels[1:])
        allowed = min(abs(loss - shifted) / _CLOSER_TO_UNSHIFTED, self.conditions.precision * loss)
        return bool(abs(loss - unshifted) < allowed)

    def _scores_first_label(self, single: Batch, first_logits: Tensor) -> bool:
        """Report whether the loss depends on a sample's first label, which no token predicts."""

        def loss_with(label: Tensor) -> Tensor:
            labels = torch.full_like(single["labels"], IGNORE_INDEX)
            labels[0, 1:2], labels[0, 0] = 0, int(label)
            loss = loss_of(self._call({**single, **self._mark, "labels": labels}))
            assert loss is not None
            return loss.float()

        # The loss is a mean over two labels, so it changes by half the range of the logits or by 0.
        change = loss_with(first_logits.argmin()) - loss_with(first_logits.argmax())
        return float(change) > float(first_logits.max() - first_logits.min()) / 4

    def _call(self, inputs: Batch) -> Any:
        return self.conditions.run(lambda: call_model(self.model, inputs))


def _locate(batch: Mapping[str, Any], lengths: list[int], packed: bool) -> list[SampleLocation]:
    if packed:
        starts = batch.get("cu_seq_lens_q", torch.tensor([0, *lengths]).cumsum(0)).tolist()
        return [SampleLocation(0, i, i + n) for i, n in zip(starts, lengths, strict=False)]
    mask = batch.get("attention_mask")
    if mask is not None and mask.ndim == 2:
        real = (row.nonzero().flatten().tolist() for row in mask)
        return [SampleLocation(i, columns[0], columns[-1] + 1) for i, columns in enumerate(real)]
    return [SampleLocation(i, 0, length) for i, length in enumerate(lengths)]


def _without(batch: Batch, *names: str) -> Batch:
    return {name: value for name, value in batch.items() if name not in names}


def _logits_or_states(output: Any) -> Tensor:
    """Find the logits, or else the hidden states, in a model's output."""
    if isinstance(output, Mapping):
        found = [output.get("logits"), output.get("last_hidden_state")]
    else:
        found = list(output) if isinstance(output, tuple) else [getattr(output, "logits", output)]
    for value in found:
        if isinstance(value, Tensor) and value.ndim:
            return value
    raise UnreadableError("it returns no logits or hidden states")
