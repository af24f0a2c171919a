"""Decides whether a difference between two runs of a model is a fault, or only rounding."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep._model.check.conditions import Conditions, MeasuredLoss

# A fault counts only if it shows in each of this many attempts.
ATTEMPTS = 3
# Outputs are judged in spans of this many consecutive tokens, by their median error. One token for
# which a router chose another expert then does not count.
SPAN_TOKENS = 16
# The length of each sample in the check for leaks.
LEAK_SAMPLE_TOKENS = 4
# Made-up samples use only token ids below this. The special ids for images and audio are higher.
PLAIN_TOKENS = 1000

# A difference is a fault if it is this many times as large as the noise.
_NOISE_MARGIN = 3
# For outputs, the noise in that rule is this quantile of all tokens' noise.
_NOISE_QUANTILE = 0.9
# The noise is taken to be at least this fraction of the precision, relative to the outputs.
_LEAST_NOISE = 0.25
# A smaller error is a fault too if it is systematic. For that, its cosine similarity between two
# seeds must exceed the first number, and its size must exceed the second as a part of the noise.
_SYSTEMATIC_COSINE, _SYSTEMATIC_SIZE = 0.2, 0.25
# The relative errors that a loss and a gradient may always have, in multiples of the precision.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 5, 2
# The check for leaks watches this many samples, and ignores changes below this part of the outputs.
_WATCHED_SAMPLES, _NEGLIGIBLE_LEAK = 5, 1e-5

# A sample's outputs in the layout that is checked, and the outputs that it should have. Both have
# the shape [tokens, features].
OutputPair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Fault:
    """The reason why a layout would train a model wrongly.

    Attributes:
        cause: The rest of a sentence that begins with the model's name.
        hint: What the user can do about it.
        options: The loader's arguments that the hint names.
    """

    cause: str
    hint: str = ""
    options: tuple[str, ...] = ()


class UnreadableError(Exception):
    """A batch or an output does not have a form that can be checked."""


class NoOutputsError(Exception):
    """A model's outputs are constant or not finite, so they could not show a fault."""


def random_tokens(conditions: Conditions, shape: Any, seed: int = 0) -> NDArray[np.int64]:
    """Return made-up token ids, which are the same on all ranks and differ between attempts."""
    generator = np.random.default_rng([conditions.noise_seed, seed])
    model = conditions.model  # Mllama embeds some tokens that it has no logits for.
    vocabulary = min(model.vocabulary, getattr(model.config, "vocab_size", 0) or PLAIN_TOKENS)
    vocabulary = min(vocabulary, PLAIN_TOKENS)
    return np.asarray(generator.integers(vocabulary, size=shape))


def leaks(
    conditions: Conditions, run: Callable[[list[Any]], Sequence[Tensor]], tokens: int
) -> bool:
    """Replace some samples of a packed row, and report whether the samples after them change.

    The row begins with the watched samples. It then has each of them again, right after a
    neighbour, and the neighbours differ between two runs. Both runs have the same shapes, so this
    finds leaks that are far smaller than ordinary rounding. The copies at the front follow nothing
    that changes, so they show how much rounding is left.

    Args:
        run: A function that packs some samples in their order, and returns the outputs of each.
        tokens: The length of each sample.
    """
    watched, *neighbours = random_tokens(conditions, (3, _WATCHED_SAMPLES, tokens))
    runs = []
    for others in neighbours:
        pairs = zip(others, watched, strict=True)
        outputs = run([*watched, *(sample for pair in pairs for sample in pair)])
        runs.append([*outputs[:_WATCHED_SAMPLES], *outputs[_WATCHED_SAMPLES + 1 :: 2]])
    scale = float(torch.cat(runs[0]).std(dim=0).norm())
    if not 0 < scale < float("inf"):
        raise NoOutputsError
    changes = [float((a - b).norm(dim=-1).max()) for a, b in zip(*runs, strict=True)]
    at_front, after_neighbour = changes[:_WATCHED_SAMPLES], sorted(changes[_WATCHED_SAMPLES:])
    # A leak must show in all watched samples but one.
    return after_neighbour[1] > _NOISE_MARGIN * max(at_front) + _NEGLIGIBLE_LEAK * scale


def wrong_outputs(
    conditions: Conditions, run: Callable[[], list[OutputPair]], precision: float = 0
) -> list[bool]:
    """Report, for each of some samples, whether its outputs are wrong by more than rounding.

    Args:
        run: A function that runs the model, and returns a pair of outputs for each sample.
        precision: The relative rounding error to allow for, if it is larger than the model's own.
    """
    first = run()
    right = torch.cat([want for _, want in first])
    if not right.isfinite().all():
        raise NoOutputsError
    least_noise = _LEAST_NOISE * max(conditions.precision, precision) * right.norm(dim=-1).mean()
    errors = [got - want for got, want in first]
    sizes = [span.median() for error in errors for span in error.norm(dim=-1).split(SPAN_TOKENS)]
    # No second run could make a fault of errors this small. A sharded model runs again anyway,
    # because other ranks may have larger errors.
    if torch.stack(sizes).max() <= _SYSTEMATIC_SIZE * least_noise and not conditions.is_sharded:
        return [False] * len(first)

    second = conditions.with_other_noise(run)
    noise = (right - torch.cat([want for _, want in second])).norm(dim=-1) + least_noise
    both = (torch.stack([e, got - want]) for e, (got, want) in zip(errors, second, strict=True))
    return [any(_is_fault(span, noise) for span in each.split(SPAN_TOKENS, dim=1)) for each in both]


def _is_fault(errors: Tensor, noise: Tensor) -> bool:
    """Judge the errors of one span of tokens, which have the shape [2 seeds, tokens, features].

    A small error is a fault too if it points the same way under both seeds. Rounding does not.
    """
    size = errors.norm(dim=-1).amin(dim=0).median()
    if not size <= _NOISE_MARGIN * noise.quantile(_NOISE_QUANTILE):
        return True
    cosine = torch.cosine_similarity(errors[0], errors[1], dim=-1).median()
    is_systematic = errors.shape[1] == SPAN_TOKENS and cosine > _SYSTEMATIC_COSINE
    return bool(is_systematic and size > _SYSTEMATIC_SIZE * noise.median())


def weighted_sum(parts: Iterable[tuple[MeasuredLoss | None, float]]) -> MeasuredLoss:
    """Add up some losses and their gradients, each multiplied by its weight."""
    known = [(part, weight) for part, weight in parts if part]
    gradients = [p.gradient * weight for p, weight in known if p.gradient is not None]
    value = sum(part.value * weight for part, weight in known)
    return MeasuredLoss(value, torch.stack(gradients).sum(0) if gradients else None)


def same_value(conditions: Conditions, got: MeasuredLoss, want: MeasuredLoss) -> bool:
    """Report whether two losses are equal up to rounding."""
    return abs(got.value - want.value) <= _LOSS_TOLERANCE * conditions.precision * abs(want.value)


def same_gradient(
    conditions: Conditions,
    got: MeasuredLoss,
    want: MeasuredLoss,
    again: Callable[[], MeasuredLoss | None],
) -> bool:
    """Report whether two gradients are equal up to rounding, or cannot be compared.

    Args:
        again: A function that computes ``want`` again. It is called to measure the noise.
    """
    if want.gradient is None or not want.gradient.isfinite().all():  # float16 may overflow.
        return True
    if got.gradient is None:
        return False
    error = (got.gradient - want.gradient).norm()
    allowed = _GRADIENT_TOLERANCE * conditions.precision * want.gradient.norm()
    other = conditions.with_other_noise(again) if error > allowed else None
    if other and other.gradient is not None:
        allowed += _NOISE_MARGIN * (other.gradient - want.gradient).norm()
    return bool(error <= allowed)
