"""Scores labels by lazy logits, with a gradient that is exact for any loss."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep._model.compiling import not_compiled
from lockstep._model.head.fields import DIFFERENTIABLE, Request, Scores, with_gradients
from lockstep._model.head.formula import sources
from lockstep._model.head.lazy import LazyGradient, LazyTensor, OperandGradients, take_state
from lockstep._model.head.sources import Product
from lockstep._model.head.tiles import Sums, Tiles
from lockstep._model.sandbox import separate_autograd

# Two gradients count as multiples of each other if they differ by at most this part of their
# largest element. That allows for a few roundings in float32.
_ROUNDING = 1e-6
# In float16, an expected gradient is scaled so that this is its largest element. Small
# probabilities then do not underflow, and the backward pass through a soft cap does not overflow.
_FLOAT16_SCALE = 2.0**8
_REDUCTIONS = "none", "sum", "mean"


@not_compiled  # The shapes in here depend on the labels' values.
def score_rows(
    logits: Tensor, rows: Tensor, labels: Tensor, request: Request, expected: Tensor | None = None
) -> Scores:
    """Score some labels, each by a certain row of lazy or ordinary logits.

    A label that the same row predicts several times is scored once.

    Args:
        logits: Logits of the shape [tokens, vocabulary].
        expected: The gradient that each log-probability is expected to get, up to a common factor.
    """
    rows, labels = rows.to(logits.device), labels.to(logits.device)
    pairs, inverse = (rows * 2**32 + labels).unique(return_inverse=True)
    rows, labels = (torch.empty_like(pairs).scatter_(0, inverse, each) for each in (rows, labels))
    if expected is not None:
        zeros = torch.zeros(len(pairs), dtype=torch.float32, device=logits.device)
        expected = zeros.index_add(0, inverse, expected.detach().to(zeros))
    is_one_each = torch.equal(rows, torch.arange(len(logits), device=rows.device))
    scores = _score(logits if is_one_each else logits[rows], labels, request, expected)
    return {name: values.index_select(0, inverse) for name, values in scores.items()}


def cross_entropy(
    input: LazyTensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Compute ``nn.functional.cross_entropy`` in tiles, or return None if its options forbid."""
    is_plain = weight is None and size_average is None and reduce is None and not label_smoothing
    has_labels = target.dtype == torch.int64 and target.device == input.device
    lines_up = input.ndim in (2, 3) and target.shape == input.shape[:1] + input.shape[2:]
    is_vocabulary = input.formula.is_transposed == (input.ndim == 3)
    if not (is_plain and has_labels and lines_up and is_vocabulary and reduction in _REDUCTIONS):
        return None
    logits = input.transpose(1, 2).flatten(0, 1) if input.ndim == 3 else input
    labels = target.flatten()
    (rows,) = torch.where(labels != ignore_index)
    expected = None if reduction == "none" else torch.ones_like(rows, dtype=torch.float32)
    losses = -_score(logits[rows], labels[rows], Request(), expected)["log_probs"]
    if reduction == "none":
        loss = losses.new_zeros(len(labels)).index_copy(0, rows, losses).view(target.shape)
    else:
        loss = losses.sum() if reduction == "sum" else losses.mean()
    return loss if torch.is_autocast_enabled(input.device.type) else loss.to(input.dtype)


def _score(logits: Tensor, labels: Tensor, request: Request, expected: Tensor | None) -> Scores:
    """Score one label for each row of some logits."""
    if not isinstance(logits, LazyTensor) or logits.was_read:
        return request.scores(logits, labels)
    if len(labels) and not isinstance(request.temperature, Tensor):
        scoring = _Scoring(logits, labels, request)
        if logits.requires_grad and torch.is_grad_enabled():
            scoring.expect(expected)
        scores = scoring.forward()
        # Tiles could not give a gradient to any weights that the function statistics has.
        if not any(values.requires_grad for values in scores.values()):
            return dict(zip(scores, _Score.apply(logits, scoring, scores), strict=True))
    return request.scores(logits.with_values(logits.formula.compute), labels)


@contextlib.contextmanager
def _restoring_random_state(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield


class _Scoring:
    """The scores of some lazy logits, from the forward pass to the backward pass."""

    def __init__(self, logits: LazyTensor, labels: Tensor, request: Request) -> None:
        self._logits, self._labels, self._request = logits, labels, request
        self._sources = sources(logits.formula.expression)
        self._tiles = Tiles(logits.formula, labels)
        self._is_frozen = not any(any(each.trained[1:]) for each in self._sources)
        self._is_float16 = any(each.dtype == torch.float16 for each in self._sources)
        self._usage, self._number = self._sources[0].usage, next(self._sources[0].losses)
        self._expected: Tensor | None = None
        self._sums: Sums | None = None
        self._random_state: tuple[Tensor, ...] = ()

    def expect(self, gradient: Tensor | None) -> None:
        """Have the forward pass prepare for a multiple of this gradient of ``log_probs``."""
        if not self._usage.note_loss(self._number):
            return
        if self._is_frozen:  # Each token's gradient can then be scaled by itself afterwards.
            gradient = torch.ones_like(self._labels, dtype=torch.float32)
        if gradient is not None and self._is_float16:
            gradient = gradient / gradient.abs().max() * _FLOAT16_SCALE
        self._expected = gradient

    def forward(self) -> Scores:
        if self._request.statistics or not all(isinstance(s, Product) for s in self._sources):
            self._random_state = _random_state(self._logits.device)
        self._sums = None if self._expected is None else self._tiles.new_sums()
        return self._tiles.score(self._request, self._sums, self._expected)

    def backward(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Return the gradient of the logits, given the gradients of some scores."""
        self._usage.note_loss_gradient(self._number)
        if torch.is_grad_enabled():  # The gradient is itself going to be differentiated.
            return self._whole_gradient(gradients)
        # A score that was joined with others gets a gradient of zeros if the loss leaves it out.
        used = {name: each for name, each in gradients.items() if name == "log_probs" or each.any()}
        gradients = used or {"log_probs": torch.zeros_like(self._labels, dtype=torch.float32)}
        compute = partial(self._whole_gradient, gradients)
        return LazyGradient.of(self._logits.formula, self._operand_gradients(gradients), compute)

    def _operand_gradients(self, gradients: Mapping[str, Tensor]) -> OperandGradients:
        factor = self._factor(gradients)
        sums, self._sums = self._sums, None
        if sums is None or factor is None:
            del sums  # The old sums are freed before the new ones are allocated.
            sums, factor = self._tiles.new_sums(), 1.0
            if sums:  # A linear layer inside an autograd function has none.
                with self._same_random_numbers():
                    self._tiles.differentiate(self._request, sums, gradients)
        return {source: total.finish(factor) for source, total in sums.items()}

    def _factor(self, gradients: Mapping[str, Tensor]) -> float | Tensor | None:
        """Return what the forward pass's sums must be multiplied by, or None if they are no use."""
        if self._sums is None or self._expected is None or gradients.keys() != {"log_probs"}:
            return None
        real, expected = gradients["log_probs"], self._expected
        if self._is_float16:
            of_rows = (each.of_rows for each in self._sums.values() if each.of_rows is not None)
            if not all(each.isfinite().all() for each in of_rows):
                return None
        if self._is_frozen:
            return real / expected
        largest = expected.abs().argmax(dim=0, keepdim=True)
        factor = real[largest] / expected[largest]
        is_multiple = (real - factor * expected).abs().max() <= _ROUNDING * real.abs().max()
        found = factor.where(is_multiple, torch.nan).item()
        return found if math.isfinite(found) else None

    def _whole_gradient(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Compute the gradient of the logits as an ordinary tensor."""
        is_recorded, lazy = torch.is_grad_enabled(), self._logits
        with separate_autograd(), self._same_random_numbers():
            logits = lazy.with_values(lazy.formula.compute)
            results, given = with_gradients(self._request.scores(logits, self._labels), gradients)
            return torch.autograd.grad(results, logits, given, create_graph=is_recorded)[0]

    @contextlib.contextmanager
    def _same_random_numbers(self) -> Iterator[None]:
        """Let ``statistics`` and the head draw the numbers that they drew in the forward pass."""
        if not self._random_state:
            yield
            return
        device = self._logits.device
        with _restoring_random_state(device):
            torch.set_rng_state(self._random_state[0])
            if device.type == "cuda":
                torch.cuda.set_rng_state(self._random_state[1], device)
            yield


def _random_state(device: torch.device) -> tuple[Tensor, ...]:
    of_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.get_rng_state(), *of_gpu


class _Score(torch.autograd.Function):
    """Connects some scores to the lazy logits that they were computed from."""

    @staticmethod
    def forward(
        ctx: Any, logits: LazyTensor, scoring: _Scoring, scores: Scores
    ) -> tuple[Tensor, ...]:
        ctx.state, ctx.names = scoring, list(scores)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(scores[name] for name in scores.keys() - DIFFERENTIABLE))
        return tuple(scores.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None, None]:
        scoring, named = take_state(ctx), zip(ctx.names, gradients, strict=True)
        given = {name: gradient for name, gradient in named if gradient is not None}
        return scoring.backward(given) if given else None, None, None
