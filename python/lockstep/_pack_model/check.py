"""Finds out which calls of a backbone can be packed, by running it on made-up batches.

The check runs in the middle of the user's own call, so it has that call's training mode, autocast
and wrappers. If the model is sharded, every rank runs the same number of passes whatever it finds.
"""

import contextlib
import enum
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep._errors import in_one_line
from lockstep._model.check.compare import (
    ATTEMPTS,
    LEAK_SAMPLE_TOKENS,
    SPAN_TOKENS,
    NoOutputsError,
    OutputPair,
    leaks,
    random_tokens,
    same_gradient,
    wrong_outputs,
)
from lockstep._model.check.conditions import Conditions
from lockstep._model.images.examples import made_up_samples
from lockstep._model.info import ModelInfo
from lockstep._model.mixers.hooks import forward_packed
from lockstep._model.mixers.search import find_mixers
from lockstep._model.sandbox import preserving_state
from lockstep._model.segments import Indices
from lockstep._pack_model.arguments import BackboneCall
from lockstep._pack_model.backbone import Backbone
from lockstep._pack_model.balancing import Share
from lockstep._pack_model.batch import CallersBatch
from lockstep._pack_model.images import CallsImages, without_image_outputs
from lockstep._pack_model.packed import PackedCall
from lockstep._pack_model.positions import PositionedBatch
from lockstep._pack_model.tree import PrefixTree

# The made-up batch has this width, and each of its rows has a sample in these columns.
_WIDTH = 2 * SPAN_TOKENS
_COLUMNS = [
    (0, _WIDTH),
    (0, SPAN_TOKENS + 5),
    (0, 3),
    (SPAN_TOKENS, _WIDTH),
    (SPAN_TOKENS - 7, _WIDTH),
]
_IS_REAL = np.array([[start <= i < stop for i in range(_WIDTH)] for start, stop in _COLUMNS])
_LEFT_PADDED_ROWS = [row for row, (start, _) in enumerate(_COLUMNS) if start]
# The second row begins with this many tokens of the first, and is compared only after them.
_SHARED_TOKENS = 5

# A long packed row is filled with samples of at most this length, of which this many are compared.
_LONG_ROW_SAMPLE, _COMPARED_SAMPLES = 128, 3
# The precision that is asked of a sample whose positions start far from zero. Rotary angles in
# float32 are less precise there, which is no reason not to count such a sample from zero.
_FAR_POSITION_PRECISION = 2.0**-7
# A sharded model makes all attempts even if the first finds no fault, and so makes fewer.
_SHARDED_ATTEMPTS = 2


class _Failure(enum.Enum):
    """A way in which a packed call can differ from the unpacked one."""

    LEAK = enum.auto()  # A sample's outputs depend on another sample.
    OUTPUTS = enum.auto()  # A sample without left padding has other outputs.
    GRADIENT = enum.auto()  # Such a sample has another gradient.
    FROM_ZERO = enum.auto()  # A left-padded sample differs if it counts from its first token.
    FROM_COLUMN = enum.auto()  # It differs if it counts from the start of its row.
    LEFT_PADDING = enum.auto()  # The padding before it differs if that attends to nothing.
    HIGHEST_POSITION = enum.auto()  # A sample's outputs depend on the row's highest position.


# The failures after which no call can be packed. The others only rule out one way of packing.
_FAULTS = {
    _Failure.LEAK: "lets packed samples see each other",
    _Failure.OUTPUTS: "gives a sample other outputs when it is packed",
    _Failure.GRADIENT: "gives a sample another gradient when it is packed",
}


@dataclass(frozen=True)
class Findings:
    """What a model allows in one kind of call.

    Attributes:
        fault: The reason why no call can be packed, in words that follow "it", or None.
        runs: Whether the model runs on a packed row at all. All ranks agree on this, whereas they
            may disagree on a fault.
        token_types: The names of the token types that the model was checked with.
        counts_from_zero: Whether a sample that is padded on the left may count its positions from
            its first token.
        counts_from_column: Whether such a sample may count them from the start of its row.
        computes_left_padding: Whether the padding before a sample has its usual outputs if it
            attends to nothing.
        exchanges: Whether samples may move to other ranks, because their outputs do not depend on
            how long the other samples in a row are.
        is_random: Whether the model draws random numbers.
    """

    fault: str | None = None
    runs: bool = False
    token_types: tuple[str, ...] = ()
    counts_from_zero: bool = False
    counts_from_column: bool = False
    computes_left_padding: bool = False
    exchanges: bool = False
    is_random: bool = False


class LongRowFindings(NamedTuple):
    """What a model allows in a long packed row.

    Attributes:
        ignores_index: Whether a sample has the same outputs at the row's end as at its start.
        ignores_first_position: Whether it has the same outputs if its positions start later.
    """

    ignores_index: bool
    ignores_first_position: bool


class BackboneCheck:
    """Runs a backbone with the options of one of the user's calls, but on made-up tokens."""

    def __init__(self, backbone: Backbone, call: BackboneCall) -> None:
        self._backbone, self._call = backbone, call
        self._differentiates = torch.is_grad_enabled()
        self._conditions = Conditions(ModelInfo(backbone.module), call.tokens.device)

    def findings(self, exchanges: bool) -> Findings:
        """Compare packed and unpacked calls on a few short samples.

        Args:
            exchanges: Whether to find out also if samples may move to other ranks.
        """
        try:
            with self._running():
                find_mixers(self._conditions, self._forward)
                failures = self._in_every_attempt(partial(self._failures, exchanges))
        except torch.OutOfMemoryError:
            raise
        except NoOutputsError:
            return Findings("has outputs that are constant or not finite")
        except Exception as error:
            return Findings(f"cannot run a packed row ({in_one_line(error)})")
        if self._backbone.positions_after is not None:
            # Such a model's positions depend on the tokens of the padding, which are not packed.
            failures |= {_Failure.FROM_ZERO, _Failure.FROM_COLUMN}
        return Findings(
            next((fault for failure, fault in _FAULTS.items() if failure in failures), None),
            runs=True,
            token_types=self._call.token_types,
            counts_from_zero=_Failure.FROM_ZERO not in failures,
            counts_from_column=_Failure.FROM_COLUMN not in failures,
            computes_left_padding=_Failure.LEFT_PADDING not in failures,
            exchanges=exchanges and _Failure.HIGHEST_POSITION not in failures,
            is_random=self._conditions.is_random,
        )

    def findings_with_images(self, images: CallsImages, text: Findings) -> Findings:
        """Compare packed and unpacked calls on samples with some real images.

        Args:
            images: The images from which ``made_up_samples`` makes the samples.
            text: What the model allows without images.

        Returns:
            What the model allows with such images. Its vision tower may add a fault, or dropout.
        """

        def failures() -> set[_Failure]:
            wrong = wrong_outputs(self._conditions, self._comparison_with(images, text))
            return {_Failure.OUTPUTS} if any(wrong) else set()

        try:
            with self._running():
                is_wrong = self._in_every_attempt(failures)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return Findings(f"cannot run a packed row with images ({in_one_line(error)})")
        if is_wrong:
            return Findings("gives a sample with images other outputs when it is packed")
        return replace(text, is_random=self._conditions.is_random)

    def _comparison_with(
        self, examples: CallsImages, text: Findings
    ) -> Callable[[], list[OutputPair]]:
        """Return a function that pairs packed and unpacked outputs of samples with images."""
        tokens = partial(random_tokens, self._conditions)
        samples, table = made_up_samples(examples.table.images, tokens)
        images, width = replace(examples, table=table), max(map(len, samples))
        is_real = np.arange(width) < np.array([[len(sample)] for sample in samples])
        if text.counts_from_zero or text.counts_from_column:
            is_real[-1] = is_real[-1, ::-1].copy()
        marked = np.full(is_real.shape, samples[-1][-1])
        marked[is_real] = np.concatenate(samples)
        given = images.inputs(marked, self._call.tokens.device)
        given["attention_mask"] = self._on_device(is_real.astype(np.int64))
        call = self._backbone.read((), {**self._call.options, **given})
        batch = replace(CallersBatch.of_tokens(call), tokens=marked, images=images)
        batch = batch.with_image_positions(call)

        def compare() -> list[OutputPair]:
            packed = self._packed(call, from_zero=text.counts_from_zero, batch=batch)
            got, want = (output[0].float().cpu() for output in (packed, self._unpacked(call)))
            return [(got[row, own], want[row, own]) for row, own in enumerate(is_real)]

        return compare

    def long_row(self, tokens: int, width: int) -> LongRowFindings:
        """Run a packed row of about this many tokens, which holds a few samples three times each.

        The first copies are at the row's start. The second copies follow them, with positions that
        end at ``width``. The third copies are at the row's end.
        """
        try:
            return self._long_row(tokens, width)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # For example, the model may look a token's index up in a short table.
            return LongRowFindings(ignores_index=False, ignores_first_position=False)

    def _long_row(self, tokens: int, width: int) -> LongRowFindings:
        backbone, conditions, count = self._backbone, self._conditions, _COMPARED_SAMPLES
        length = min(_LONG_ROW_SAMPLE, backbone.context or sys.maxsize, max(width, SPAN_TOKENS))
        rows = 3 * count + max(tokens // length - 2 * count, 0)
        first, moved, last = slice(count), slice(count, 2 * count), slice(-count, None)
        positions = np.tile(np.arange(length), (rows, 1))
        if backbone.takes_any_position:
            positions[moved] += max(width - length, 0)
        with self._running():
            ids = random_tokens(conditions, (rows, length))
            ids[moved] = ids[last] = ids[first]
            call = self._call_on(ids, position_ids=positions)
            by_seed: dict[int, Tensor] = {}  # The two comparisons share their runs.

            def beside_first(copies: slice) -> list[OutputPair]:
                if (seed := conditions.noise_seed) not in by_seed:
                    states = self._packed(call, shares=False)[0]
                    by_seed[seed] = torch.cat([states[first], states[moved], states[last]])
                kept = by_seed[seed].float().cpu()
                return list(zip(kept[copies], kept[first], strict=True))

            wrong_at_end = wrong_outputs(conditions, partial(beside_first, last))
            wrong_if_moved = wrong_outputs(
                conditions, partial(beside_first, moved), _FAR_POSITION_PRECISION
            )
        # Each compared sample counts as one attempt.
        return LongRowFindings(
            ignores_index=not all(wrong_at_end),
            ignores_first_position=backbone.takes_any_position and not all(wrong_if_moved),
        )

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with preserving_state(self._backbone.module), self._conditions.applied():
            yield

    def _in_every_attempt(self, find: Callable[[], set[_Failure]]) -> set[_Failure]:
        """Return the failures that show in every attempt."""
        is_sharded, failures = self._conditions.is_sharded, find()
        for attempt in range(1, _SHARDED_ATTEMPTS if is_sharded else ATTEMPTS):
            if failures or is_sharded:
                self._conditions.begin_attempt(attempt)
                failures &= find()
        return failures

    def _failures(self, exchanges: bool) -> set[_Failure]:
        """Make one attempt, and return the failures that it shows."""
        conditions, failures = self._conditions, set()
        if leaks(conditions, self._outputs_of_samples, LEAK_SAMPLE_TOKENS):
            failures.add(_Failure.LEAK)

        ids = random_tokens(conditions, _IS_REAL.shape)
        ids[1, :_SHARED_TOKENS] = ids[0, :_SHARED_TOKENS]
        call = self._call_on(ids, attention_mask=_IS_REAL.astype(np.int64))
        meanings: list[_Failure] = []

        def compare() -> list[OutputPair]:
            pairs = self._output_pairs(call, exchanges)
            meanings[:] = [failure for failure, _ in pairs]
            return [pair for _, pair in pairs]

        wrong = wrong_outputs(conditions, compare)
        failures |= {failure for failure, is_wrong in zip(meanings, wrong, strict=True) if is_wrong}
        if self._differentiates:
            if not self._has_same_gradient(call, slice(_LEFT_PADDED_ROWS[0])):
                failures.add(_Failure.GRADIENT)
            if not self._has_same_gradient(call, slice(_LEFT_PADDED_ROWS[0], None)):
                failures.add(_Failure.FROM_ZERO)
        return failures

    def _outputs_of_samples(self, samples: list[Any]) -> Sequence[Tensor]:
        return [*self._packed(self._call_on(np.stack(samples)), shares=False)[0].float().cpu()]

    def _output_pairs(
        self, call: BackboneCall, exchanges: bool
    ) -> list[tuple[_Failure, OutputPair]]:
        """Pair packed outputs with the right ones, and say which failure a difference would be."""
        want = _all_features(self._unpacked(call))
        from_column = _all_features(self._packed(call))
        from_zero = _all_features(self._packed(call, from_zero=True))
        pairs = []
        for row, (start, stop) in enumerate(_COLUMNS):
            own = row, slice(_SHARED_TOKENS if row == 1 else start, stop)
            if row in _LEFT_PADDED_ROWS:
                pairs.append((_Failure.FROM_COLUMN, (from_column[own], want[own])))
                pairs.append((_Failure.FROM_ZERO, (from_zero[own], want[own])))
            else:
                pairs.append((_Failure.OUTPUTS, (from_column[own], want[own])))
        padding = _LEFT_PADDED_ROWS, [_COLUMNS[row][0] - 1 for row in _LEFT_PADDED_ROWS]
        pairs.append((_Failure.LEFT_PADDING, (from_column[padding], want[padding])))

        if exchanges and self._backbone.context and self._backbone.takes_any_position:
            # The padding gets a position beyond the context, as another rank's sample might have.
            positions = np.where(_IS_REAL, np.arange(_WIDTH), 2 * self._backbone.context)
            given = {**call.given, "position_ids": self._on_device(positions)}
            beside_long = _all_features(self._packed(replace(call, given=given)))
            pairs.append((_Failure.HIGHEST_POSITION, (beside_long[0], from_column[0])))
        return pairs

    def _has_same_gradient(self, call: BackboneCall, rows: slice) -> bool:
        """Compare the packed and the unpacked gradient of a made-up loss on some rows."""
        is_real = self._on_device(_IS_REAL[rows, :, None])

        def loss(run: Callable[[BackboneCall], Any]) -> Tensor:
            states: Tensor = run(call)[0][rows].float()
            weights = torch.arange(states.numel(), device=states.device).view(states.shape).cos()
            return (states * weights * is_real.to(states.device)).sum()

        measure_unpacked = partial(self._conditions.measure, partial(loss, self._unpacked))
        want = measure_unpacked()
        got = self._conditions.measure(partial(loss, partial(self._packed, from_zero=True)))
        assert want
        assert got
        return same_gradient(self._conditions, got, want, measure_unpacked)

    def _call_on(self, ids: Indices, **arrays: Indices) -> BackboneCall:
        """Return a call that has the user's options, with these tokens and other inputs."""
        given = {name: self._on_device(array) for name, array in arrays.items()}
        given["input_ids"] = self._on_device(ids)
        given |= {name: torch.zeros_like(given["input_ids"]) for name in self._call.token_types}
        call = BackboneCall.of(self._backbone.parameters, (), {**self._call.options, **given})
        embedding = None if self._call.packs_ids else self._backbone.module.get_input_embeddings()
        return replace(call, embedding=embedding)

    def _on_device(self, array: Any) -> Tensor:
        return torch.tensor(array, device=self._call.tokens.device)

    # These methods call forward directly, because the backbone's own hooks are running already.

    def _forward(self, inputs: dict[str, Any]) -> Any:
        types = dict.fromkeys(self._call.token_types, torch.zeros_like(inputs["input_ids"]))
        return self._backbone.module.forward(**inputs, **types)

    def _unpacked(self, call: BackboneCall) -> Any:
        forward = self._backbone.module.forward
        return self._conditions.run(lambda: forward(**call.given, use_cache=False))

    def _packed(
        self,
        call: BackboneCall,
        shares: bool = True,
        from_zero: bool = False,
        batch: CallersBatch | None = None,
    ) -> Any:
        backbone = self._backbone
        positioned = PositionedBatch.of(
            batch or CallersBatch.of(call),
            from_zero=from_zero,
            computes_left_padding=True,
            keeps_highest_position=backbone.takes_any_position,
        )
        packed = PackedCall(call, positioned, Share.own(PrefixTree.of(positioned.samples, shares)))
        return self._conditions.run(
            lambda: packed.unpack(forward_packed(backbone.module, **backbone.arguments_of(packed)))
        )


def _all_features(output: Any) -> Tensor:
    """Join all tensors of an output for the made-up batch, in the shape [rows, width, features]."""
    tensors = (tensor.reshape(*_IS_REAL.shape, -1) for tensor in _tensors_in(output))
    return torch.cat([tensor.float().cpu() for tensor in tensors], dim=2)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = without_image_outputs(value).values() if isinstance(value, Mapping) else value
    is_nested = isinstance(value, Mapping | tuple | list)
    return [tensor for item in items for tensor in _tensors_in(item)] if is_nested else []
