"""Derives the state before each piece from what the piece's ancestors do to any state.

A run of tokens turns a state ``S`` into ``factor * S + added``. Each rank finds those two tensors
for its own ancestors without knowing ``S``, so all ranks work at once. One exchange then brings
each rank the tensors for the ancestors that other ranks hold.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep._model.scans.gather import Gather
from lockstep._model.scans.pieces import NO_PARENT, Crossings, Piece, by_depth
from lockstep._model.segments import Segments, Span


@dataclass(frozen=True)
class Transition:
    """What a run of tokens does to a state, or what each of several runs does.

    Attributes:
        factor: What the state is multiplied by.
        added: What is then added to the state.
        multiply: Multiplies a factor by a state or by another factor.
    """

    factor: Tensor
    added: Tensor
    multiply: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, state: Tensor) -> Tensor:
        return self.multiply(self.factor, state) + self.added

    def then(self, later: "Transition") -> "Transition":
        """Return the transition of this run followed by another."""
        return Transition(
            self.multiply(later.factor, self.factor), later(self.added), self.multiply
        )

    def unbind(self) -> list["Transition"]:
        """Return the transition of each of several runs."""
        pairs = zip(self.factor.unbind(), self.added.unbind(), strict=True)
        return [Transition(factor, added, self.multiply) for factor, added in pairs]


class Handover:
    """The plan by which states reach the pieces of one row.

    A *run* here is a piece of this rank, or a span that another rank holds. The runs are numbered
    with the pieces first, and then the spans in the order in which they arrive.

    Attributes:
        ancestors: The numbers of the pieces whose transitions are needed, here or on another rank.
    """

    def __init__(self, segments: Segments, pieces: list[Piece], device: torch.device) -> None:
        crossings = Crossings.of(segments)
        self._segments = segments
        self._counts = [*map(len, crossings.sent)], [*map(len, crossings.received)]
        offsets = [piece.offset for piece in pieces]

        def pieces_in(span: Span) -> range:
            stop = span.offset + span.size
            return range(
                bisect.bisect_left(offsets, span.offset), bisect.bisect_left(offsets, stop)
            )

        self._sent = [pieces_in(span) for span in itertools.chain(*crossings.sent)]
        received = {s: len(pieces) + n for n, s in enumerate(itertools.chain(*crossings.received))}
        self._arrivals = list(received.values())
        self._parents = [piece.parent for piece in pieces] + [NO_PARENT] * len(received)
        for segment in segments.own if received else ():
            for earlier, later in itertools.pairwise([*segment.ancestors, segment.span]):
                if earlier in received or later in received:
                    child = received[later] if later in received else pieces_in(later)[0]
                    parent = received[earlier] if earlier in received else pieces_in(earlier)[-1]
                    self._parents[child] = parent

        parents = set(self._parents) - {NO_PARENT}
        self.ancestors = sorted(parents.union(*self._sent) - set(self._arrivals))
        self._order = [run for level in by_depth(self._parents) for run in level if run in parents]
        # The states are stacked after an empty one.
        place = {run: number for number, run in enumerate([NO_PARENT, *self._order])}
        self._initial = Gather(np.array([place[p] for p in self._parents[: len(pieces)]]), device)

    def initial_states(self, own: Transition, depends_on: Sequence[Tensor]) -> Tensor:
        """Return the state before each piece.

        Args:
            own: The transitions of ``ancestors``.
            depends_on: The inputs of the scan.
        """
        transitions = dict(zip(self.ancestors, own.unbind(), strict=True))
        states = {NO_PARENT: own.added.new_zeros(own.added.shape[1:])}
        with torch.autocast(own.added.device.type, enabled=False):
            if self._segments.exchanges:
                arrived = self._exchange(own, transitions, depends_on)
                transitions.update(zip(self._arrivals, arrived.unbind(), strict=True))
                # Every rank must repeat the exchange in its backward pass, even if nothing arrived.
                states[NO_PARENT] = states[NO_PARENT] + _zero_from([arrived.added])
            for run in self._order:
                states[run] = transitions[run](states[self._parents[run]])
        return self._initial(torch.stack(list(states.values())))

    def _exchange(
        self, own: Transition, transitions: dict[int, Transition], depends_on: Sequence[Tensor]
    ) -> Transition:
        """Send the transitions of this rank's spans, and return those of other ranks' spans."""
        shapes = own.factor.shape[1:], own.added.shape[1:]
        sizes = [shape.numel() for shape in shapes]
        # The gradient must pass through the exchange on every rank or on none.
        rows = [own.added.new_zeros(0, sum(sizes)) + _zero_from([*depends_on, own.factor])]
        for pieces in self._sent:
            span = functools.reduce(Transition.then, [transitions[piece] for piece in pieces])
            rows.append(torch.cat([span.factor.flatten(), span.added.flatten()])[None])
        exchange = self._segments.exchange(*self._counts)
        assert exchange
        factor, added = exchange(torch.cat(rows)).split(sizes, dim=1)
        return Transition(
            factor.unflatten(1, shapes[0]), added.unflatten(1, shapes[1]), own.multiply
        )


def _zero_from(tensors: Sequence[Tensor]) -> Tensor:
    """Return a zero that autograd takes to depend on some tensors, even if those hold a NaN."""
    return torch.stack([tensor[:0].sum().float() for tensor in tensors]).sum()
