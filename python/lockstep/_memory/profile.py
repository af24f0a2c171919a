"""Holds a model's probes, and asks the Go planner what follows from them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep._memory.attention import AttentionMemory
from lockstep._memory.layers import Layers
from lockstep._memory.meters import measuring
from lockstep._memory.shapes import Shape
from lockstep._planner import ask


@dataclass
class Probe:
    """A measured pass. The Go type ``memory.Probe`` explains the fields."""

    shape: Shape
    recomputed: int
    peak: int = 0
    layers: list[int] = field(default_factory=list)
    nanos: int = 0

    def fields(self) -> dict[str, Any]:
        """Return the numbers under the names of the planner's fields."""
        others = {name.title(): value for name, value in vars(self).items() if name != "shape"}
        return self.shape.fields() | others


class Choice(NamedTuple):
    """The fewest layers that a batch must recompute, and the most bytes that it then needs."""

    recomputed: int
    peak: int


class Profile:
    """What has been measured of a model on a device."""

    def __init__(self, model: nn.Module, device: torch.device, is_compiled: bool) -> None:
        self.device, self.layers = device, Layers(model, is_compiled)
        self.probes: list[Probe] = []
        # Probes that recomputed all layers, with the most bytes that each held between two layers.
        # A probe's tokens are read late, because the watcher corrects them after the probe has run.
        self._waiting: list[tuple[Probe, int]] = []
        self.attention = AttentionMemory.of(model, device)

    @contextlib.contextmanager
    def probing(self, shape: Shape, recomputed: int) -> Iterator[Probe]:
        """Measure a block that runs one batch. The yielded probe is complete after the block."""
        probe = Probe(shape, recomputed)
        with (
            measuring(self.device) as meter,
            self.layers.observing(meter, recomputed) as kept,
            self.layers.observing_waits(meter) as held,
        ):
            yield probe
            probe.peak, probe.layers = meter.peak, kept
        if held and recomputed == self.layers.recomputable:
            self._waiting.append((probe, max(held)))

    def waiting_bytes(self, tokens: int) -> int | None:
        """Return what a batch holds between two layers, or None if that is not known.

        The figure is for a batch that recomputes all layers. Layers that are kept may hold
        attention scores, which do not follow the tokens.
        """
        if not (self._waiting and self.layers.recomputable == len(self.layers)):
            return None
        probed, held = max((probe.shape.tokens, held) for probe, held in self._waiting)
        return held * tokens // probed

    def choose(self, shape: Shape, budget: int) -> Choice:
        """Return how a batch must run to stay within a budget, or as near to that as it can."""
        return Choice(**self.ask("recompute", Batch=shape.fields(), Budget=budget))

    def ask(self, call: str, **options: Any) -> Any:
        """Return the planner's answer to a call about this profile."""
        profile = {
            "Probes": [probe.fields() for probe in self.probes],
            "Recomputable": self.layers.recomputable,
            "KeyBytes": self.attention.key_bytes,
            "PairBytes": self.attention.pair_bytes,
            "Depth": 0 if self.layers.always_recompute else self.attention.depth,
        }
        return ask(call, profile | options, [], kept=True).result
