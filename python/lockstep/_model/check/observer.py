"""Reads a model's outputs for the samples of a batch, and for each of them alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.check.compare import RUN, UnreadableError
from lockstep._model.check.conditions import Conditions, Measured
from lockstep._model.info import ModelInfo
from lockstep._model.loss import PACKING_KEYS, Labels, loss_of
from lockstep._model.sandbox import call

Row = dict[str, Any]
Batch = dict[str, Any]
Collate = Callable[[list[Row]], Any]

_RUNS = 4  # of a long sample, from its first tokens to its last
_FEATURES = 4096  # of a vocabulary's logits, which are plenty to tell two outputs apart


@dataclass(frozen=True)
class Span:
    """Where a sample lies in a batch.

    Attributes:
        scattered: Where each of the places from ``start`` to ``stop`` really is, if elsewhere.
    """

    line: int
    start: int
    stop: int
    scattered: Tensor | None = None

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def places(self) -> Tensor:
        """The tokens that are looked at, counted from the start of the line."""
        if self.scattered is not None:
            return self.scattered[Span(self.line, self.start, self.stop).places]
        if self.size <= _RUNS * RUN:
            return torch.arange(self.start, self.stop)
        firsts = torch.linspace(self.start, self.stop - RUN, _RUNS).long()
        return (firsts[:, None] + torch.arange(RUN)).flatten()


class Observer:
    """Runs a model on collated rows."""

    def __init__(self, model: ModelInfo, collate: Collate, labels: Labels, marked: bool) -> None:
        self.model, self.labels = model, labels
        self.conditions = Conditions(model, model.weight.device)
        self._collate = collate
        self._mark = {"loss_share": torch.tensor(1.0)} if marked else {}
        self.has_other_losses = False  # such as a router's, in the last output that had a loss

    def _call(self, inputs: Batch) -> Any:
        return self.conditions.run(lambda: call(self.model, inputs))

    def collate(self, rows: Sequence[Row], packed: bool) -> tuple[Batch, list[Span]]:
        """Return a batch of these rows, and where each lies in it."""
        batch = self._collate([dict(row) for row in rows])
        tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not isinstance(tokens, Tensor) or tokens.ndim != 2:
            raise UnreadableError("collate_fn does not return input_ids of two dimensions")
        if len(tokens) != (1 if packed else len(rows)):
            layout = "in one line" if packed else "each in a line of its own"
            raise UnreadableError(f"collate_fn does not put the samples {layout}")

        lengths = [len(row["input_ids"]) for row in rows]
        mask = batch.get("attention_mask")
        if packed:
            bounds = batch.get("cu_seq_lens_q", torch.tensor([0, *lengths]).cumsum(0)).tolist()
            spans = [Span(0, start, start + n) for start, n in zip(bounds, lengths, strict=False)]
        elif mask is not None and mask.ndim == 2:
            attended = (line.nonzero().flatten().tolist() for line in mask)
            spans = [Span(i, places[0], places[-1] + 1) for i, places in enumerate(attended)]
        else:
            spans = [Span(i, 0, length) for i, length in enumerate(lengths)]
        if self._mark and not self.model.takes_any:  # the loop takes out what is for itself
            needed = {"input_ids", "labels", *self.model.inputs}
            return {name: value for name, value in batch.items() if name in needed}, spans
        return dict(batch), spans

    def alone(self, row: Row, batch: Batch, span: Span, packed: bool) -> Batch:
        """Return the ordinary input for one sample of a batch."""
        single, (own,) = self.collate([row], packed)
        shape, length = single["input_ids"].shape, span.size
        for name, value in single.items():
            if name == "labels" and not self.labels.by_token:
                continue
            if name in ("input_ids", "labels"):  # which a collator may draw at random
                single[name] = batch[name][span.line, None, span.start : span.stop]
            elif isinstance(value, Tensor) and value.shape == shape and "decoder" not in name:
                single[name] = value[:, own.start : own.start + length]
        if self.model.core is None:  # whose own attention may need the boundaries
            return single
        unneeded = {*PACKING_KEYS, "position_ids"} - row.keys() if packed else set()
        return {name: value for name, value in single.items() if name not in unneeded}

    def outputs(self, batch: Batch, spans: Sequence[Span]) -> list[Tensor]:
        """Return some outputs of each sample, by token and feature."""
        inputs = {**batch, **self._mark}
        if self.model.core is None:
            inputs["num_items_in_batch"] = torch.tensor(1)
            inputs = inputs if self._mark else _without(inputs, "labels", "num_items_in_batch")
        elif not self.model.encoder_decoder:
            inputs = _without(inputs, "labels")

        # Places count from the end, since prompt tuning puts tokens of its own at the start.
        places = [span.places - batch["input_ids"].shape[1] for span in spans]
        if "logits_to_keep" in self.model.inputs and self.labels is Labels.NEXT:
            kept, found = torch.cat(places).unique(return_inverse=True)
            values = _values(self._call({**inputs, "logits_to_keep": kept}))
            if values.shape[1] == len(kept):
                places = list(found.split([len(p) for p in places]))
        else:
            values = _values(self._call(inputs))

        if values.ndim < 3:
            if len(values) < len(batch["input_ids"]) or len(spans) > len(values):
                raise UnreadableError("it takes a packed batch for one sample")
            picked = [values[span.line].reshape(1, -1) for span in spans]
        elif self.model.encoder_decoder:
            picked = [values[span.line, :RUN] for span in spans]
        else:
            picked = [values[s.line, p] for s, p in zip(spans, places, strict=True)]
        return [value.flatten(1)[:, :_FEATURES].float().cpu() for value in picked]

    def loss(self, batch: Batch, total: int | None) -> Measured | None:
        """Return a batch's loss in a step of ``total`` labels."""
        if total is None and self.model.core is None:
            total = int(self.labels.count(batch))

        def compute() -> Tensor | None:
            count = {} if total is None else {"num_items_in_batch": torch.tensor(total)}
            output = self._call({**batch, **self._mark, **count})
            names = output if isinstance(output, Mapping) else ()
            self.has_other_losses = any(name.endswith("_loss") for name in names)
            return loss_of(output)

        return self.conditions.measure(compute)

    def predicts_in_place(self, single: Batch) -> bool:
        """Report whether the loss scores each token by its own outputs, not those of the last."""
        labels = single["labels"][0]
        output = self._call({**single, **self._mark})
        precision = self.conditions.precision
        logits = output.get("logits") if isinstance(output, Mapping) else None
        if (loss := loss_of(output)) is None or logits is None or logits.shape[1] != len(labels):
            return False
        if labels.max() >= logits.shape[-1]:  # Tensor parallelism may shard the vocabulary.
            return False
        logits, labels = logits[0].float(), labels.to(logits.device)
        in_place = nn.functional.cross_entropy(logits, labels)
        shifted = nn.functional.cross_entropy(logits[:-1], labels[1:])
        return bool(abs(loss - in_place) < min(abs(loss - shifted) / 100, precision * loss))


def _without(batch: Batch, *names: str) -> Batch:
    return {name: value for name, value in batch.items() if name not in names}


def _values(output: Any) -> Tensor:
    """Find the logits or hidden states in what a model returned."""
    if isinstance(output, Mapping):
        found = [output.get("logits"), output.get("last_hidden_state")]
    else:
        found = list(output) if isinstance(output, tuple) else [getattr(output, "logits", output)]
    for value in found:
        if isinstance(value, Tensor) and value.ndim:
            return value
    raise UnreadableError("it returns no logits or hidden states")
