"""Lets batches take turns at each layer, each with random numbers of its own.

Gradient checkpointing notes the state of the random generators before a layer, and restores it to
compute the layer again. If another batch drew numbers in between, dropout would use other masks in
the two passes, and the gradient would be wrong.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from lockstep._offload.scoring.interleave import run_interleaved, wait_for_turn
from lockstep._offload.scoring.model_state import ModelState

_this_thread = threading.local()  # On the thread of a batch, "generators" are those to restore.


def take_turns(
    calls: Sequence[Callable[[], Any]], model: nn.Module, device: torch.device
) -> list[Any]:
    """Return the result of each call. All calls pass through one layer before any goes on."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    # A generator that no call uses ends as it began, as it would after a loop over the calls.
    final = {generator: generator.get_state() for generator in generators}
    # Each generator gives its own seeds, so the seeds change whenever it has been used.
    seeds = [torch.randint(2**62, (len(calls),), generator=g, device=g.device) for g in generators]
    advanced = {generator: generator.get_state() for generator in generators}

    def run(call: Callable[[], Any], *own_seeds: int) -> Any:
        _this_thread.generators = generators
        first = [
            g.manual_seed(seed).get_state() for g, seed in zip(generators, own_seeds, strict=True)
        ]
        # On a GPU, all backward passes would otherwise share one thread, and could not take turns.
        with torch.autograd.set_multithreading_enabled(False):
            result = call()
        for generator, state in zip(generators, first, strict=True):
            if not generator.get_state().equal(state):
                final[generator] = advanced[generator]
        return result

    try:
        arguments = zip(calls, *(each.tolist() for each in seeds), strict=True)
        return run_interleaved([partial(run, *each) for each in arguments], ModelState(model))
    finally:
        for generator, state in final.items():
            generator.set_state(state)


def wait_for_layers(layers: Hashable) -> None:
    """If batches are taking turns, let the others finish with the open layer."""
    states = {each: each.get_state() for each in getattr(_this_thread, "generators", ())}
    wait_for_turn(layers)
    for generator, state in states.items():
        generator.set_state(state)
