"""Switches recomputation for each layer of a model, and measures what each layer keeps."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from lockstep._memory.meters import Meter
from lockstep._upstream import transformers as upstream
from lockstep._upstream.deepspeed import is_partitioned
from lockstep._upstream.sharding import has_checkpoint_wrappers, is_sharded
from lockstep._upstream.torch.autograd import is_in_backward

# Beside what it has saved, a batch that waits at a layer holds a few tensors of the size of that
# layer's input: the input itself, its normalized copies and, in the backward pass, its gradient.
_STATES_IN_USE = 4


class Layers:
    """The layers of a model, in the order in which they are chosen for recomputation.

    The first layers are the cheapest to recompute, because the backward pass has freed all later
    layers by the time that it reaches them.

    Args:
        model: The unwrapped model.
        is_compiled: Whether the model runs under ``torch.compile``, which would compile the model
            again for every choice of layers.

    Attributes:
        recomputable: How many layers the user has turned checkpointing on for, and may be kept.
        always_recompute: Whether the model has checkpointing that cannot be switched or observed.
        are_sharded: Whether all ranks must recompute the same layers. A layer gathers weights again
            when it is recomputed if FSDP has wrapped a part of it, as FSDP does with LoRA.
    """

    def __init__(self, model: nn.Module, is_compiled: bool) -> None:
        layers = upstream.checkpointable_layers(model)
        checkpointed = set(upstream.checkpointed_modules(model))
        # ZeRO-3 gathers a layer's weights again to recompute the layer, and prefetches in the order
        # of the batch before. Its layers must therefore do the same in every batch.
        is_fixed = is_compiled or (checkpointed and any(map(is_partitioned, model.parameters())))
        is_wrapped = has_checkpoint_wrappers(model)
        layers = [] if is_fixed or is_wrapped else layers
        self.always_recompute = not layers and bool(checkpointed or is_wrapped)
        self._layers = sorted(layers, key=lambda layer: layer not in checkpointed)
        self.recomputable = len(checkpointed.intersection(layers))
        self.are_sharded = is_sharded(model)

    def __len__(self) -> int:
        return len(self._layers)

    def recomputing(self, count: int) -> contextlib.AbstractContextManager[None]:
        """Recompute only the first layers for the length of a block."""
        return upstream.keeping_activations(self._layers[count : self.recomputable])

    @contextlib.contextmanager
    def counting_tokens(self) -> Iterator[list[int]]:
        """Fill the yielded list with the tokens of each call of a layer that records a graph."""
        calls: list[int] = []

        def count(_: nn.Module, args: tuple[Any, ...]) -> None:
            if torch.is_grad_enabled() and args and isinstance(args[0], torch.Tensor):
                calls.append(args[0].shape[:-1].numel())

        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.register_forward_pre_hook(count))
            yield calls

    @contextlib.contextmanager
    def observing_waits(self, meter: Meter) -> Iterator[list[int]]:
        """Fill the yielded list with the bytes that a batch would hold if it waited at a layer."""
        held: list[int] = []
        start = meter.level

        def note(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            if args and isinstance(args[0], torch.Tensor) and not is_in_backward():
                held.append(meter.level - start + _STATES_IN_USE * args[0].nbytes)

        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.register_forward_hook(note))
            yield held

    @contextlib.contextmanager
    def observing(self, meter: Meter, recomputed: int) -> Iterator[list[int]]:
        """Like ``recomputing``, and fill the yielded list with the bytes that each layer keeps.

        A recomputed layer is measured in the backward pass, where it keeps for a moment what it
        would otherwise have kept throughout. If a layer is called several times, its bytes add up.
        """
        kept, starts = [0] * len(self), [0] * len(self)

        def begin(number: int, *_: Any) -> None:
            starts[number] = meter.level

        def end(number: int, *_: Any) -> None:
            kept[number] += max(meter.level - starts[number], 0)

        with self.recomputing(recomputed), contextlib.ExitStack() as stack:
            for number, layer in enumerate(self._layers):
                before, after = partial(begin, number), partial(end, number)
                if number < recomputed:
                    watch = partial(_watch_second_call, before, after)
                    stack.enter_context(upstream.wrapping_checkpointed(layer, watch))
                else:  # These hooks lie inside FSDP's, so the gathered weights do not count.
                    stack.enter_context(layer.register_forward_pre_hook(before))
                    stack.enter_context(layer.register_forward_hook(after, prepend=True))
            yield kept


def _watch_second_call(
    before: Callable[[], None], after: Callable[[], None], forward: Callable[..., Any]
) -> Callable[..., Any]:
    """Wrap a layer's function, which a checkpoint calls once in each of the two passes."""
    calls = 0

    def watched(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls != 2:
            return forward(*args, **kwargs)
        before()
        try:
            return forward(*args, **kwargs)
        finally:  # A checkpoint stops the function with an exception once it has all that it needs.
            after()

    return watched
