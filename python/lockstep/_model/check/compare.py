"""Tells a fault from rounding, in outputs and in gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep._model.check.conditions import Conditions, Measured

ATTEMPTS = 3  # in all of which a fault must show
RUN = 16  # consecutive tokens that are judged together
PLAIN_TOKENS = 1000  # those for images and audio lie higher
WITNESS_TOKENS = 4  # in each sample of the check for leaks

_MARGIN = 3  # how many times the noise a difference must be
_ALIKE = 0.2  # the cosine from which two errors have a common cause
_WITNESSES = 5

# A sample's outputs in the layout that is checked, and its right outputs, by token and feature.
Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Fault:
    """Why a layout would train a model wrongly. ``cause`` follows the model's name."""

    cause: str
    hint: str = ""


class UnreadableError(Exception):
    """A batch or an output is not of a form that can be checked."""


class NoOutputsError(Exception):
    """A model's outputs are constant or not finite, and so could show no fault."""


def in_one_line(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def random_tokens(conditions: Conditions, shape: Any, seed: int = 0) -> NDArray[np.int64]:
    vocabulary = min(conditions.model.vocabulary, PLAIN_TOKENS)
    return np.asarray(
        np.random.default_rng([conditions.salt, seed]).integers(vocabulary, size=shape)
    )


def leaks(
    conditions: Conditions, run: Callable[[list[Any]], Sequence[Tensor]], tokens: int
) -> bool:
    """Change some samples of a batch, and report whether the samples right after them change.

    Both runs have the same shapes, so this finds leaks that are far smaller than rounding. What
    rounding is left shows in the samples at the front, which have only later ones to be moved by.

    Args:
        run: Packs samples of so many tokens in their order, and returns the outputs of each.
    """
    witnesses, *neighbours = random_tokens(conditions, (3, _WITNESSES, tokens))
    runs = []
    for others in neighbours:
        pairs = zip(others, witnesses, strict=True)
        outputs = run([*witnesses, *(sample for pair in pairs for sample in pair)])
        runs.append([*outputs[:_WITNESSES], *outputs[_WITNESSES + 1 :: 2]])
    scale = float(torch.cat(runs[0]).std(dim=0).norm())
    if not 0 < scale < float("inf"):
        raise NoOutputsError
    changes = [float((a - b).norm(dim=-1).max()) for a, b in zip(*runs, strict=True)]
    front, behind = changes[:_WITNESSES], sorted(changes[_WITNESSES:])
    return behind[1] > _MARGIN * max(front) + 1e-5 * scale


def wrong_outputs(
    conditions: Conditions, run: Callable[[], list[Pair]], precision: float = 0
) -> list[bool]:
    """Report which of some samples' outputs differ from the right ones by more than rounding.

    Args:
        precision: The rounding to allow for, if that is coarser than the model's own.
    """
    first = run()
    right = torch.cat([want for _, want in first])
    if not right.isfinite().all():
        raise NoOutputsError
    least_noise = max(conditions.precision, precision) / 4 * right.norm(dim=-1).mean()
    errors = [got - want for got, want in first]
    sizes = [part.median() for error in errors for part in error.norm(dim=-1).split(RUN)]
    if torch.stack(sizes).max() <= least_noise and not conditions.is_sharded:
        return [False] * len(first)  # which spares the second salt

    second = conditions.salted(run)
    noise = (right - torch.cat([want for _, want in second])).norm(dim=-1) + least_noise
    both = (torch.stack([e, got - want]) for e, (got, want) in zip(errors, second, strict=True))
    return [any(_is_no_chance(part, noise) for part in each.split(RUN, dim=1)) for each in both]


def _is_no_chance(error: Tensor, noise: Tensor) -> bool:
    """Judge the errors of a run of tokens, by salt, token and feature.

    A small error is a fault too if it points the same way under both salts, as rounding does not.
    """
    size = error.norm(dim=-1).amin(dim=0).median()
    if not size <= _MARGIN * noise.quantile(0.9):
        return True
    likeness = torch.cosine_similarity(error[0], error[1], dim=-1).median()
    return bool(error.shape[1] == RUN and likeness > _ALIKE and size > noise.median() / 4)


def weighed_sum(parts: Iterable[tuple[Measured | None, float]]) -> Measured:
    """Add up some losses and their gradients, each with a weight."""
    known = [(part, weight) for part, weight in parts if part]
    gradients = [p.gradient * weight for p, weight in known if p.gradient is not None]
    value = sum(part.value * weight for part, weight in known)
    return Measured(value, torch.stack(gradients).sum(0) if gradients else None)


def same_value(conditions: Conditions, got: Measured, want: Measured) -> bool:
    return abs(got.value - want.value) <= 5 * conditions.precision * abs(want.value)


def same_gradient(
    conditions: Conditions, got: Measured, want: Measured, again: Callable[[], Measured | None]
) -> bool:
    """Compare two gradients. ``again`` computes the right one anew, to measure the noise."""
    if want.gradient is None or not want.gradient.isfinite().all():  # float16 may overflow
        return True
    if got.gradient is None:
        return False
    error = (got.gradient - want.gradient).norm()
    allowed = 2 * conditions.precision * want.gradient.norm()
    if error > allowed and (other := conditions.salted(again)) and other.gradient is not None:
        allowed += _MARGIN * (other.gradient - want.gradient).norm()
    return bool(error <= allowed)
