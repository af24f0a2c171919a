"""Finds out, by running a backbone on made-up batches, which calls it lets us pack.

The check runs in the middle of the user's own call, and so in its mode and under its autocast and
wrappers. If the model is sharded, every rank runs the same number of passes whatever it finds.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep._model.check.compare import (
    ATTEMPTS,
    RUN,
    WITNESS_TOKENS,
    NoOutputsError,
    Pair,
    in_one_line,
    leaks,
    random_tokens,
    same_gradient,
    wrong_outputs,
)
from lockstep._model.check.conditions import Conditions
from lockstep._model.info import ModelInfo
from lockstep._model.sandbox import untouched
from lockstep._model.segments import Places
from lockstep._pack_model.arguments import Arguments
from lockstep._pack_model.backbone import Backbone
from lockstep._pack_model.balancing import Share
from lockstep._pack_model.batch import CallersBatch
from lockstep._pack_model.packed import Numbered, PackedCall
from lockstep._pack_model.tree import Tree

_WIDTH = 2 * RUN
# The first and last column of each row's sample. The second row begins as the first does, and is
# compared from there on. The last two are padded on the left.
_SPANS = (0, _WIDTH), (0, RUN + 5), (0, 3), (RUN, _WIDTH), (RUN - 7, _WIDTH)
_FORK, _LEFT = 5, (3, 4)
_LONG_WIDTH, _COPIES = 128, 3  # of the rows that fill a long packed row, and that are compared
# Rotary angles in float32 lose precision far from zero, which is no fault of a renumbered sample.
_SHIFTED_PRECISION = 2.0**-7
_SHARDED_ATTEMPTS = 2


@dataclass(frozen=True)
class Findings:
    """What a model allows, under some circumstances.

    Attributes:
        fault: Why no call can be packed, in words that follow "it".
        runs: Whether it runs on a packed row at all. Unlike a fault, all ranks agree on this.
        token_types: The names of the token types that it was checked with.
        counts_from_zero: Whether a sample that is padded on the left may count from position 0.
        counts_columns: Whether such a sample may count from the start of its row.
        left_padding: Whether padding before a sample gives the outputs of attending to nothing.
        exchanges: Whether a sample's outputs are the same beside samples of any length.
        is_random: Whether it draws random numbers.
    """

    fault: str | None = None
    runs: bool = False
    token_types: tuple[str, ...] = ()
    counts_from_zero: bool = False
    counts_columns: bool = False
    left_padding: bool = False
    exchanges: bool = False
    is_random: bool = False


class Check:
    """Runs a backbone as one of the user's calls would, on other tokens."""

    def __init__(self, backbone: Backbone, call: Arguments) -> None:
        self._backbone, self._call = backbone, call
        self._differentiates = torch.is_grad_enabled()
        self._conditions = Conditions(ModelInfo(backbone.module), call.tokens.device)

    def findings(self, exchanges: bool) -> Findings:
        try:
            with self._running():
                faults = self._in_every_attempt(partial(self._faults, exchanges))
        except torch.OutOfMemoryError:
            raise
        except NoOutputsError:
            return Findings("has outputs that are constant or not finite")
        except Exception as error:
            return Findings(f"cannot run a packed row ({in_one_line(error)})")
        causes = {
            "leak": "lets packed samples see each other",
            "outputs": "gives a sample other outputs when it is packed",
            "gradient": "gives a sample another gradient when it is packed",
        }
        return Findings(
            next((cause for name, cause in causes.items() if name in faults), None),
            runs=True,
            token_types=self._call.token_types,
            counts_from_zero="from zero" not in faults,
            counts_columns="columns" not in faults,
            left_padding="padding" not in faults,
            exchanges=exchanges and "far" not in faults,
            is_random=self._conditions.is_random,
        )

    def long_row(self, tokens: int, width: int) -> tuple[bool, bool]:
        """Run a packed row of so many tokens, with some samples in it three times.

        Report whether their outputs are the same at the row's end as at its start, and whether
        they are the same if their positions count up to ``width``.
        """
        try:
            return self._long_row(tokens, width)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # as when the model looks its tokens' places up in a table
            return False, False

    def _long_row(self, tokens: int, width: int) -> tuple[bool, bool]:
        size = min(_LONG_WIDTH, self._backbone.context or _LONG_WIDTH, max(width, RUN))
        rows = 3 * _COPIES + max(tokens // size - 2 * _COPIES, 0)
        positions = np.tile(np.arange(size), (rows, 1))
        if self._backbone.computes_positions:
            positions[_COPIES : 2 * _COPIES] += max(width - size, 0)
        with self._running():
            ids = random_tokens(self._conditions, (rows, size))
            ids[_COPIES : 2 * _COPIES] = ids[-_COPIES:] = ids[:_COPIES]
            call = self._call_on(ids, position_ids=positions)
            known: dict[int, Tensor] = {}

            def copies(first: int) -> list[Pair]:
                if (salt := self._conditions.salt) not in known:
                    states = self._packed(call, shares=False)[0]
                    known[salt] = states[[*range(2 * _COPIES), *range(-_COPIES, 0)]].float().cpu()
                return list(zip(known[salt][first:], known[salt][:_COPIES], strict=False))

            late = wrong_outputs(self._conditions, partial(copies, 2 * _COPIES))
            shifted = wrong_outputs(self._conditions, partial(copies, _COPIES), _SHIFTED_PRECISION)
        return not all(late), self._backbone.computes_positions and not all(shifted)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with untouched(self._backbone.module), self._conditions.applied():
            yield

    def _in_every_attempt(self, find: Callable[[], set[str]]) -> set[str]:
        """Return the faults that show every time."""
        sharded, faults = self._conditions.is_sharded, find()
        for attempt in range(1, _SHARDED_ATTEMPTS if sharded else ATTEMPTS):
            if faults or sharded:
                self._conditions.salt = 2 * attempt
                faults &= find()
        return faults

    def _faults(self, exchanges: bool) -> set[str]:
        conditions = self._conditions
        faults = {"leak"} if leaks(conditions, self._witnesses, WITNESS_TOKENS) else set()

        ids = random_tokens(conditions, (len(_SPANS), _WIDTH))
        ids[1, :_FORK] = ids[0, :_FORK]
        mask = np.array([[first <= i < stop for i in range(_WIDTH)] for first, stop in _SPANS])
        call = self._call_on(ids, attention_mask=mask.astype(np.int64))
        names: list[str] = []

        def compare() -> list[Pair]:
            pairs = self._pairs(call, mask, exchanges)
            names[:] = [name for name, _ in pairs]
            return [pair for _, pair in pairs]

        wrong = wrong_outputs(conditions, compare)
        faults |= {name for name, is_wrong in zip(names, wrong, strict=True) if is_wrong}
        if self._differentiates:
            rows = {"gradient": slice(_LEFT[0]), "from zero": slice(_LEFT[0], None)}
            faults |= {n for n in rows if not self._has_same_gradient(call, mask, rows[n])}
        return faults

    def _witnesses(self, samples: list[Any]) -> Sequence[Tensor]:
        return [*self._packed(self._call_on(np.stack(samples)), shares=False)[0].float().cpu()]

    def _pairs(self, call: Arguments, mask: Any, exchanges: bool) -> list[tuple[str, Pair]]:
        """Pair packed outputs with the right ones, under the fault that a difference shows."""
        want = self._features(self._plain(call))
        columns = self._features(self._packed(call))
        from_zero = self._features(self._packed(call, from_zero=True))
        pairs = []
        for row, (first, stop) in enumerate(_SPANS):
            own = slice(_FORK if row == 1 else first, stop)
            name = "columns" if row in _LEFT else "outputs"
            pairs.append((name, (columns[row, own], want[row, own])))
            if row in _LEFT:
                pairs.append(("from zero", (from_zero[row, own], want[row, own])))
        before = _LEFT, [_SPANS[row][0] - 1 for row in _LEFT]
        pairs.append(("padding", (columns[before], want[before])))

        if exchanges and self._backbone.context and self._backbone.computes_positions:
            positions = np.where(mask, np.arange(_WIDTH), 2 * self._backbone.context)
            far = {**call.given, "position_ids": self._on_device(positions)}
            beside_far = self._packed(replace(call, given=far))
            pairs.append(("far", (self._features(beside_far)[0], columns[0])))
        return pairs

    def _has_same_gradient(self, call: Arguments, mask: Any, rows: slice) -> bool:
        counted = self._on_device(mask[rows, :, None])

        def loss(run: Callable[[Arguments], Any]) -> Tensor:
            states: Tensor = run(call)[0][rows].float()
            weights = torch.arange(states.numel(), device=states.device).view(states.shape).cos()
            return (states * weights * counted.to(states.device)).sum()

        plain = partial(loss, self._plain)
        packed = partial(loss, partial(self._packed, from_zero=True))
        want, got = self._conditions.measure(plain), self._conditions.measure(packed)
        assert want
        assert got
        return same_gradient(self._conditions, got, want, partial(self._conditions.measure, plain))

    def _call_on(self, ids: Places, **arrays: Places) -> Arguments:
        """Return the user's call, with other tokens."""
        given = {name: self._on_device(array) for name, array in arrays.items()}
        given["input_ids"] = self._on_device(ids)
        given |= {name: torch.zeros_like(given["input_ids"]) for name in self._call.token_types}
        call = Arguments.of(self._backbone.parameters, (), {**self._call.options, **given})
        embedding = None if self._call.packs_ids else self._backbone.module.get_input_embeddings()
        return replace(call, embedding=embedding)

    def _on_device(self, array: Any) -> Tensor:
        return torch.tensor(array, device=self._call.tokens.device)

    def _plain(self, call: Arguments) -> Any:
        forward = self._backbone.module.forward  # which passes over the backbone's own hooks
        return self._conditions.run(lambda: forward(**call.given, use_cache=False))

    def _packed(self, call: Arguments, shares: bool = True, from_zero: bool = False) -> Any:
        backbone = self._backbone
        numbered = Numbered.of(CallersBatch.of(call), from_zero, True, backbone.computes_positions)
        packed = PackedCall(call, numbered, Share.own(Tree.of(numbered.samples, shares)))
        return self._conditions.run(
            lambda: packed.unpack(backbone.module.forward(**backbone.arguments_of(packed)))
        )

    def _features(self, output: Any) -> Tensor:
        """Return all of an output's tensors side by side, by row, column and feature."""
        tensors = _tensors(output)
        return torch.cat([t.reshape(len(_SPANS), _WIDTH, -1).float().cpu() for t in tensors], dim=2)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, Mapping) else value
    is_nested = isinstance(value, Mapping | tuple | list)
    return [tensor for item in items for tensor in _tensors(item)] if is_nested else []
