"""Computes scores and their gradients for one tile of logits at a time."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep._model.head.fields import Request, Scores, first_maximum, with_gradients
from lockstep._model.head.formula import (
    Formula,
    evaluate,
    sources,
    trained_sources,
    without_widening,
)
from lockstep._model.head.sources import Product, Source
from lockstep._model.head.sums import GradientSums
from lockstep._model.sandbox import separate_autograd

Sums = dict[Source, GradientSums]

# A tile has about this many logits, but at least this many tokens. Each tile reads the weight and
# rewrites its gradient, which takes longer than the arithmetic if the tile has fewer tokens. The
# numbers for a CPU were tuned on one core with vocabularies of 4,096 and 151,936. The numbers for
# other devices come from the ratio of an H100's arithmetic to its memory bandwidth.
_CPU_TILE, _DEVICE_TILE = (2**21, 256), (2**27, 512)
# Matrix kernels are fastest if the number of a tile's tokens is a multiple of this.
_ALIGNMENT = 64


def tokens_in_tile(vocabulary: int, device: torch.device) -> int:
    """Return the most tokens whose logits are held at once."""
    elements, _ = _CPU_TILE if device.type == "cpu" else _DEVICE_TILE
    return _round_up(max(elements // vocabulary, fewest_tokens_in_tile(device)))


def fewest_tokens_in_tile(device: torch.device) -> int:
    """Return the number of tokens that fit in a tile however large the vocabulary is."""
    return (_CPU_TILE if device.type == "cpu" else _DEVICE_TILE)[1]


def _round_up(tokens: int) -> int:
    return -(-tokens // _ALIGNMENT) * _ALIGNMENT


@dataclass
class _Tile:
    """The logits of some tokens.

    Attributes:
        span: Which of the scored rows those tokens are.
        states, outputs: Each source's input and output for the tokens.
        leaves: The outputs again, detached from anything that their sources have recorded.
        logits: The logits, which autograd connects to the leaves if they are to be differentiated.
    """

    span: slice
    states: dict[Source, Tensor]
    outputs: dict[Source, Tensor]
    leaves: dict[Source, Tensor]
    logits: Tensor

    def add_gradient(self, sums: Sums, results: list[Tensor], gradients: list[Tensor]) -> None:
        """Add the sources' gradients, given those of some results of this tile."""
        leaves = [self.leaves[source] for source in sums]
        if results[0] is not leaves[0]:
            gradients = [*torch.autograd.grad(results, leaves, gradients)]
        for (source, total), gradient in zip(sums.items(), gradients, strict=True):
            total.add(self.span, self.states[source], self.outputs[source], gradient)


class Tiles:
    """The scores of one label for each of at least one row of some logits."""

    def __init__(self, formula: Formula, labels: Tensor) -> None:
        self._expression = without_widening(formula.expression)
        self._rows, self._labels = formula.rows.flatten(), labels
        self._columns, self._device = formula.columns, formula.device
        self._dtype = torch.promote_types(formula.dtype, torch.float32)
        count = -(-len(labels) // tokens_in_tile(formula.columns, formula.device))
        self._size = min(_round_up(-(-len(labels) // count)), len(labels))

    def new_sums(self) -> Sums:
        trained = trained_sources(self._expression)
        return {source: GradientSums(source, self._rows) for source in trained}

    def score(
        self, request: Request, sums: Sums | None = None, gradient: Tensor | None = None
    ) -> Scores:
        """Return the scores.

        Args:
            sums: Where to add the gradients of the sources, if those are wanted too.
            gradient: The gradient of the log-probabilities that leads to those gradients.
        """
        exponents, parts = self._buffer(), []
        powers = self._buffer() if "entropy" in request.fields else exponents
        is_product = isinstance(self._expression, Product)
        for tile in self._tiles(sums is not None, exponents):
            logits, labels = tile.logits.detach(), self._labels[tile.span, None]
            scores = {}
            if request.statistics:  # The result might be a view of a buffer.
                scores["statistics"] = request.statistics(request.scaled(logits).clone()).clone()
            softmax = _Softmax(request, logits, labels, exponents, powers)
            parts.append(scores | softmax.scores)
            if sums and gradient is not None:
                # Autograd may need the values of any logits that are not a bare product.
                out = logits if is_product else torch.empty_like(logits)
                softmax.write_gradient(gradient[tile.span, None], out)
                tile.add_gradient(sums, [tile.logits], [out])
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def differentiate(self, request: Request, sums: Sums, gradients: Mapping[str, Tensor]) -> None:
        """Compute the logits again, and add the sources' gradients, given those of some scores."""
        if gradients.keys() == {"log_probs"}:
            self.score(Request(temperature=request.temperature), sums, gradients["log_probs"])
            return
        request = replace(request, fields=request.fields & gradients.keys())
        for tile in self._tiles(records=True):
            with separate_autograd():
                scores = request.scores(tile.logits, self._labels[tile.span])
            own = {name: each[tile.span] for name, each in gradients.items()}
            tile.add_gradient(sums, *with_gradients(scores, own))

    def _buffer(self) -> Tensor:
        return torch.empty(self._size, self._columns, dtype=self._dtype, device=self._device)

    def _tiles(self, records: bool, spare: Tensor | None = None) -> Iterator[_Tile]:
        """Yield the tiles, each of which overwrites the one before.

        Args:
            records: Whether the tiles will be differentiated.
            spare: A buffer that may hold the logits, if they are a bare product.
        """
        buffers = {source: self._buffer_for(source, spare) for source in sources(self._expression)}
        for start in range(0, len(self._rows), self._size):
            span = slice(start, start + self._size)
            rows, states, outputs = self._rows[span], {}, {}
            for source, buffer in buffers.items():
                states[source] = source.states.index_select(0, rows)
                out = None if buffer is None else buffer[: len(rows)]
                outputs[source] = source.compute(states[source], records, out)
            leaves = {
                source: output.detach().requires_grad_(records and any(source.trained))
                for source, output in outputs.items()
            }
            with separate_autograd() if records else contextlib.nullcontext():
                logits = evaluate(self._expression, leaves)
            yield _Tile(span, states, outputs, leaves, logits)

    def _buffer_for(self, source: Source, spare: Tensor | None) -> Tensor | None:
        if not isinstance(source, Product):
            return None
        if spare is not None and source is self._expression and source.dtype == spare.dtype:
            return spare
        return source.states.new_empty(self._size, source.columns)


class _Softmax:
    """The softmax of a tile, in as few passes over the tile as possible.

    It works with powers of 2, because ``exp2`` is several times as fast as ``exp`` on some CPUs.

    Args:
        labels: A column with a label for each row of ``logits``.
        exponents, powers: Buffers, which may be one buffer unless the entropy is requested. The
            first may be the memory of ``logits``.
    """

    def __init__(
        self, request: Request, logits: Tensor, labels: Tensor, exponents: Tensor, powers: Tensor
    ) -> None:
        exponents, powers = exponents[: len(logits)], powers[: len(logits)]
        fields, temperature, scores = request.fields, request.temperature, {}
        if "is_top1" in fields:
            best = first_maximum(logits)[:, None]
            largest, scores["is_top1"] = logits.gather(1, best), (best == labels).to(powers.dtype)
        else:
            largest = logits.amax(-1, keepdim=True)
        if "mean_logits" in fields:
            scores["mean_logits"] = logits.mean(-1, True, dtype=powers.dtype) / temperature

        scale = 1 / (math.log(2) * temperature)
        torch.add(largest.to(powers.dtype) * -scale, logits, alpha=scale, out=exponents)
        of_label = exponents.gather(1, labels)
        total = torch.exp2(exponents, out=powers).sum(-1, keepdim=True)
        log_total = total.log2()
        scores["log_probs"] = (of_label - log_total).clamp(max=0) * math.log(2)
        if "entropy" in fields:  # A logit of minus infinity gives a term that is not a number.
            mean = exponents.mul_(powers).nansum(-1, keepdim=True) / total
            scores["entropy"] = (log_total - mean) * math.log(2)
        if "log_sum_sq_probs" in fields:
            norm = torch.linalg.vector_norm(powers, dim=-1, keepdim=True)
            scores["log_sum_sq_probs"] = 2 * (norm / total).log()

        self.scores = {name: column[:, 0] for name, column in scores.items()}
        self._powers, self._total = powers, total
        self._labels, self._temperature = labels, temperature

    def write_gradient(self, gradient: Tensor, out: Tensor) -> None:
        """Write the gradient of the logits, given a column with that of the log-probabilities."""
        gradient = gradient / self._temperature
        at_label = gradient * (1 - self._powers.gather(1, self._labels) / self._total)
        torch.mul(self._powers, -gradient / self._total, out=out)
        out.scatter_(1, self._labels, at_label.to(out.dtype))
