"""Reads a model's outputs for the samples of a batch, and for each of them alone."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.info import ModelInfo
from lockstep._model.loss import PACKING_KEYS, Labels, loss_of
from lockstep._model.sandbox import call

Row = dict[str, Any]
Batch = dict[str, Any]
Collate = Callable[[list[Row]], Any]

RUN = 16  # consecutive tokens that are judged together
_RUNS = 4  # of a long sample, from its first tokens to its last
_FEATURES = 4096  # of a vocabulary's logits, which are plenty to tell two outputs apart
_LEAST_PRECISION = 2e-5  # float32 is finer, but long sums in another order are not
_TF32 = 2.0**-10


class UnreadableError(Exception):
    """A batch or an output is not of a form that can be checked."""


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
    def places(self) -> Tensor:
        """The tokens that are looked at, counted from the start of the line."""
        if self.scattered is not None:
            return self.scattered[Span(self.line, self.start, self.stop).places]
        if self.stop - self.start <= _RUNS * RUN:
            return torch.arange(self.start, self.stop)
        firsts = torch.linspace(self.start, self.stop - RUN, _RUNS).long()
        return (firsts[:, None] + torch.arange(RUN)).flatten()


class Observer:
    """Runs a model on collated rows.

    Attributes:
        precision: The relative rounding of the coarsest numbers that the model computes with.
        salt: Seeds a change to the embeddings that is as small as that rounding, and the same
            for every token. With another salt the model is as good as the same, but all its
            roundings fall anew. That shows how much of a difference may be chance.
    """

    def __init__(self, model: ModelInfo, collate: Collate, labels: Labels, marked: bool) -> None:
        self.model, self.labels = model, labels
        self._collate = collate
        self._mark = {"loss_share": torch.tensor(1.0)} if marked else {}
        self.precision = _TF32 if model.weight.is_cuda else _LEAST_PRECISION
        self.salt = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self.model.module.modules():
                hooks.enter_context(module.register_forward_hook(self._see))
            yield

    def _see(self, module: nn.Module, args: Any, output: Any) -> Tensor | None:
        if not (isinstance(output, Tensor) and output.is_floating_point() and output.ndim):
            return None
        if output.element_size() == 2:
            self.precision = max(self.precision, torch.finfo(output.dtype).eps)
        if not isinstance(module, nn.Embedding):
            return None
        change = torch.randn(output.shape[-1], generator=torch.Generator().manual_seed(self.salt))
        return (output * (1 + self.precision / 2 * change.to(output.device))).to(output.dtype)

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
        shape, length = single["input_ids"].shape, span.stop - span.start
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
            values = _values(call(self.model, {**inputs, "logits_to_keep": kept}))
            if values.shape[1] == len(kept):
                places = list(found.split([len(p) for p in places]))
        else:
            values = _values(call(self.model, inputs))

        if values.ndim < 3:
            if len(values) < len(batch["input_ids"]) or len(spans) > len(values):
                raise UnreadableError("it takes a packed batch for one sample")
            picked = [values[span.line].reshape(1, -1) for span in spans]
        elif self.model.encoder_decoder:
            picked = [values[span.line, :RUN] for span in spans]
        else:
            picked = [values[s.line, p] for s, p in zip(spans, places, strict=True)]
        return [value.flatten(1)[:, :_FEATURES].float().cpu() for value in picked]

    def twice(self, batch: Batch, spans: Sequence[Span]) -> list[Tensor]:
        """Return each sample's outputs under this salt and the next, stacked."""
        first = self.outputs(batch, spans)
        self.salt += 1
        second = self.outputs(batch, spans)
        self.salt -= 1
        return [torch.stack(pair) for pair in zip(first, second, strict=True)]

    def loss(self, batch: Batch, total: int | None) -> tuple[float | None, bool]:
        """Return a batch's loss in a step of ``total`` labels, and whether it has other parts."""
        if total is None and self.model.core is None:
            total = int(self.labels.count(batch))
        count = {} if total is None else {"num_items_in_batch": torch.tensor(total)}
        output = call(self.model, {**batch, **self._mark, **count})
        loss = loss_of(output)
        others = isinstance(output, Mapping) and any(name.endswith("_loss") for name in output)
        return None if loss is None else float(loss), others

    def predicts_in_place(self, single: Batch) -> bool:
        """Report whether the loss scores each token by its own outputs, not those of the last."""
        labels = single["labels"][0]
        output = call(self.model, {**single, **self._mark})
        logits = output.get("logits") if isinstance(output, Mapping) else None
        if (loss := loss_of(output)) is None or logits is None or logits.shape[1] != len(labels):
            return False
        logits, labels = logits[0].float(), labels.to(logits.device)
        in_place = nn.functional.cross_entropy(logits, labels)
        shifted = nn.functional.cross_entropy(logits[:-1], labels[1:])
        return bool(abs(loss - in_place) < min(abs(loss - shifted) / 100, self.precision * loss))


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
