"""Runs a scan over the pieces of a packed row."""

import abc
from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep._model.attention.masks import PackedRow
from lockstep._model.scans.gather import joined
from lockstep._model.scans.handover import Handover, Transition
from lockstep._model.scans.pieces import NO_PARENT, Piece, by_depth, pieces_of
from lockstep._model.scans.schedule import Batching, Call, Schedule, call_cost
from lockstep._model.segments import Segments


class Recurrence(abc.ABC):
    """A scan whose final state is an affine function of its initial state.

    Each input of the scan has the tokens as its first dimension. A token whose inputs are all zero
    must leave the state as it is.

    Attributes:
        batching: How the kernel takes several pieces, as ``Schedule`` expects it.
    """

    batching: Batching | int = Batching.PADDED

    @abc.abstractmethod
    def kernel(
        self, call: Call, inputs: Sequence[Tensor], initial: Tensor | None, needs_final: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return a call's outputs, and the state after each of its pieces if that is needed.

        Args:
            inputs: The call's part of what ``prepare`` returned.
            initial: The state before each piece, or None for empty states.
        """

    @abc.abstractmethod
    def transitions(self, schedule: Schedule, inputs: Sequence[Tensor]) -> Transition:
        """Return what each of a schedule's pieces does to a state. No piece has a parent."""

    @abc.abstractmethod
    def no_transitions(self, inputs: Sequence[Tensor]) -> Transition:
        """Return what ``transitions`` would for no pieces: empty tensors of the right shapes."""

    def prepare(self, schedule: Schedule, inputs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        """Return the inputs of each call, in the shape [rows, length, ...]."""
        calls = [call for level in schedule.levels for call in level]
        laid_out = [schedule.from_row(tensor) for tensor in inputs]
        split = [tensor.split(schedule.sizes) if calls[1:] else [tensor] for tensor in laid_out]
        return [
            [tensor.unflatten(0, (call.rows, call.length)) for tensor in tensors]
            for call, *tensors in zip(calls, *split, strict=True)
        ]

    def over(self, row: PackedRow, inputs: Sequence[Tensor]) -> Tensor:
        """Return the outputs for a row's tokens, with zeros for its padding."""
        tokens, device = len(inputs[0]), inputs[0].device
        plan = row.bounds.cached(
            ("scan", self.batching, tokens, device),
            lambda: _Plan(row, tokens, self.batching, device),
        )
        initial = None
        if plan.handover is not None:
            ancestors = plan.ancestors
            own = self.transitions(ancestors, inputs) if ancestors else self.no_transitions(inputs)
            initial = plan.handover.initial_states(own, depends_on=inputs)
        outputs, _ = self._run(plan.outputs, inputs, initial, all_final=False)
        return plan.outputs.to_row(joined([output.flatten(0, 1) for output in outputs]))

    def final_states(
        self, schedule: Schedule, inputs: Sequence[Tensor], initial: Tensor | None = None
    ) -> Tensor:
        """Return the state after each of a schedule's pieces, in float32."""
        _, states = self._run(schedule, inputs, initial, all_final=True)
        return schedule.final(joined(states)).float()

    def _run(
        self, schedule: Schedule, inputs: Sequence[Tensor], states: Tensor | None, all_final: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return each call's outputs, and each level's final states if ``all_final`` is set."""
        prepared = iter(self.prepare(schedule, inputs))
        outputs, kept = [], []
        for calls in schedule.levels:
            needs_final = all_final or calls is not schedule.levels[-1]
            finals = []
            for call in calls:
                initial = None if states is None else call.initial(states)
                output, final = self.kernel(call, next(prepared), initial, needs_final)
                outputs.append(output)
                if needs_final:
                    assert final is not None
                    finals.append(final)
            states = joined(finals) if finals else None
            if all_final and states is not None:
                kept.append(states)
        return outputs, kept


class _Plan:
    """How all layers scan one row.

    Usually each piece starts from the state that its parent's kernel call returned. That takes
    calls for each level of the tree, and would make a rank wait for all ranks before it. For a deep
    tree or a split sample, one pass therefore finds what each ancestor does to any state, the
    handover derives every piece's initial state from that, and a second pass scans all pieces.

    Attributes:
        outputs: The pass that gives the outputs.
        handover: Derives the initial states for that pass, or is None if it goes level by level.
        ancestors: The pass before the handover, or None if no piece needs one.
    """

    def __init__(
        self, row: PackedRow, tokens: int, batching: Batching | int, device: torch.device
    ) -> None:
        pieces, samples = pieces_of(row), row.samples
        self.handover: Handover | None = None
        self.ancestors: Schedule | None = None
        if isinstance(samples, Segments) and (
            samples.exchanges or _two_passes_pay(pieces, batching, device)
        ):
            self.handover = Handover(samples, pieces, device)
            pieces = [piece._replace(parent=NO_PARENT) for piece in pieces]
            if ancestors := [pieces[number] for number in self.handover.ancestors]:
                self.ancestors = Schedule(ancestors, tokens, batching, device)
        self.outputs = Schedule(pieces, tokens, batching, device)


def _two_passes_pay(pieces: list[Piece], batching: Batching | int, device: torch.device) -> bool:
    """Return whether the calls that two passes save cost more than the first pass."""
    if isinstance(batching, int):  # Chunks go level by level even within a piece.
        return False
    parents = [piece.parent for piece in pieces]
    ancestor_tokens = sum(pieces[number].size for number in set(parents) - {NO_PARENT})
    # The first pass carries a state of up to twice the usual width.
    return (len(by_depth(parents)) - 2) * call_cost(device) > 2 * ancestor_tokens
