"""Finds a backbone's mixers, by running it on a plain batch and then on the same samples packed.

Before each module runs on the packed row, the search calls the module with NaN in one sample. A
module that mixes tokens spreads the NaN to the other samples, however small its weights are. The
search then looks inside the module, and makes the smallest part that stops the spreading a mixer.

The search is no proof. A module that cannot be mended is left as it is, and the check that follows
decides whether the model may be packed.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lockstep._model.attention.layer import mask_for
from lockstep._model.attention.masks import PackedRow
from lockstep._model.check.compare import random_tokens
from lockstep._model.check.conditions import Conditions, is_checking
from lockstep._model.mixers.arguments import Arguments, Signature, leaves, output_axes, with_leaves
from lockstep._model.mixers.hooks import (
    Mixer,
    ignored,
    in_layout,
    mixers_of,
    set_mixers,
    without_layout,
)
from lockstep._model.segments import Route, Segment, Segments, Span, join_ranges
from lockstep._upstream.torch.modules import all_modules
from lockstep._upstream.transformers import attention_implementation, eager_sources
from lockstep._upstream.transformers_loading import is_transformers_model

# The packed row holds a shared prefix, one branch of it, a whole sample, and the other branch. The
# row's length and the samples' length are primes that no feature is likely to have as its size.
_SHARED, _WIDTH = 10, 19
_PREFIX, _WHOLE = Span(0, 0, 0, _SHARED), Span(0, _WIDTH, 0, _WIDTH)
_FIRST, _SECOND = (Span(0, offset, _SHARED, _WIDTH) for offset in (_SHARED, 2 * _WIDTH))
_SEGMENTS = [
    Segment(_PREFIX, []),
    Segment(_FIRST, [_PREFIX]),
    Segment(_WHOLE, []),
    Segment(_SECOND, [_PREFIX]),
]
_ROW_LENGTH = _SECOND.offset + _SECOND.size
# For each token of the plain batch, its index in the packed row.
_INDICES = join_ranges(
    (span.offset, span.size) for span in (_PREFIX, _FIRST, _PREFIX, _SECOND, _WHOLE)
).reshape(-1, _WIDTH)
# Two outputs are the same if they differ by less than this many times the precision.
_TOLERANCE = 8
# The attribute in which a backbone holds the circumstances under which it has been searched.
_SEARCHED = "_lockstep_searched"


Mixers = dict[nn.Module, Mixer]


class _PlainCall(NamedTuple):
    arguments: Arguments
    output: Any


def find_mixers(conditions: Conditions, run: Callable[[dict[str, Any]], Any]) -> None:
    """Put hooks on the mixers of a model that is running under some conditions.

    The search is repeated only if the model's modules, kernels or mode have changed. A mixer then
    stays a mixer, and never gets a faster way to run, since the model may be changed back.

    Args:
        run: A function that calls the model with some keyword arguments.
    """
    model = conditions.model
    backbone, device = model.backbone, model.weight.device
    kinds = tuple(type(module).__name__ for module in all_modules(backbone))
    circumstances = device, model.weight.dtype, model.attention, backbone.training, kinds
    if circumstances in (searched := vars(backbone).setdefault(_SEARCHED, set())):
        return
    ids = random_tokens(conditions, _INDICES.shape)
    ids[1, :_SHARED] = ids[0, :_SHARED]
    plain = np.stack([ids, np.broadcast_to(np.arange(_WIDTH), ids.shape)])
    packed = np.empty((2, 1, _ROW_LENGTH), np.int64)
    packed[:, 0, _INDICES] = plain

    def call(pairs: Any, make_mask: Callable[[Tensor], Tensor]) -> Any:
        tokens, positions = torch.tensor(pairs, device=device)
        inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
        return conditions.run(partial(run, inputs | {"attention_mask": make_mask(tokens)}))

    route = Route(_INDICES.ravel(), [_INDICES.size], np.arange(_INDICES.size), [_INDICES.size])
    implementation = attention_implementation(model.config)
    row = PackedRow(Segments(0, _SEGMENTS, route), implementation, by_sample=True)

    def layout_mask(tokens: Tensor) -> Tensor:
        return mask_for(row, tokens, eager_sources(backbone)).without_counts()

    earlier, search = mixers_of(backbone), _Search(row, conditions, device)
    runs = partial(call, plain, torch.ones_like), partial(call, packed, layout_mask)
    try:
        with ignored.holding([*earlier.values()]):
            search.examine_parts(backbone, *runs)
        searched.add(circumstances)
    finally:
        set_mixers(backbone, _merged(earlier, search.found))


def _merged(earlier: Mixers, found: Mixers) -> Mixers:
    """Join two searches' mixers. The earlier hooks stay, since another thread may be using them."""
    for module in earlier.keys() & found.keys():
        found[module].remove()
        earlier[module].signature = earlier[module].signature or found[module].signature
    return found | earlier


class _Search:
    """The state of one search.

    Attributes:
        found: The mixers that have been found so far, whose hooks are installed.
    """

    def __init__(self, row: PackedRow, conditions: Conditions, device: torch.device) -> None:
        self._row, self._conditions = row, conditions
        self._indices = torch.tensor(_INDICES, device=device)
        self.found: Mixers = {}

    def examine_parts(
        self, module: nn.Module, run_plain: Callable[[], Any], run_packed: Callable[[], Any]
    ) -> None:
        """Run a module on both layouts, and examine each of its parts just before the part runs."""
        parts, plain = list(_parts(module)), dict[nn.Module, _PlainCall]()

        def record(part: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            if is_checking():  # Other threads may be calling the model too.
                plain.setdefault(part, _PlainCall(Arguments(args, kwargs), output))

        def examine(part: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if part not in plain or not is_checking():
                return None
            mixer = self._examine(part, Arguments(args, kwargs), plain.pop(part))
            # A hook that is added while the hooks are running is not called until the next call.
            return mixer.before(part, args, kwargs) if mixer else None

        with contextlib.ExitStack() as hooks, without_layout():
            for part in parts:
                hooks.enter_context(part.register_forward_hook(record, with_kwargs=True))
            run_plain()
        with contextlib.ExitStack() as hooks, in_layout(self._row, _ROW_LENGTH):
            for part in (part for part in parts if part not in self.found):
                hooks.enter_context(part.register_forward_pre_hook(examine, with_kwargs=True))
            run_packed()

    def _examine(self, module: nn.Module, packed: Arguments, plain: _PlainCall) -> Mixer | None:
        """Mend a module if it mixes samples. Return its own hooks, if the mending gave it any."""
        is_right = partial(self._keeps_samples_apart, module, packed, plain)
        if is_right(None):
            return None
        if any(_parts(module)):
            run_plain = partial(_forward, module, plain.arguments)
            _attempt(
                partial(self.examine_parts, module, run_plain, partial(_forward, module, packed))
            )
            if is_right(None):
                return None

        signature = _attempt(partial(Signature.learn, packed, *plain, self._indices))
        if not (signature and signature.outputs):
            return None
        if not is_right(apart := Mixer(signature)):
            return None
        mixer, output_with = Mixer(None), partial(self._output, module, packed)
        if not (is_right(mixer) and self._same(output_with(mixer), output_with(apart))):
            mixer = apart
        for inner in module.modules():
            if inner in self.found:
                self.found.pop(inner).remove()
        mixer.install(module)
        self.found[module] = mixer
        return mixer

    def _keeps_samples_apart(
        self, module: nn.Module, packed: Arguments, plain: _PlainCall, mixer: Mixer | None
    ) -> bool:
        whole, others = self._indices[-1], self._indices[:-1].flatten()
        with_nan = {
            path: value.index_fill(dim, whole.to(value.device), torch.nan)
            for path, (value, dim) in _by_token(packed).items()
        }
        output = _attempt(partial(self._output, module, with_leaves(packed, with_nan), mixer))
        if output is None:
            return False
        states = _by_token(output).values()
        if any(value.isnan().any() for value, _ in states):
            watched = (value.index_select(dim, others.to(value.device)) for value, dim in states)
            return not any(value.isnan().any() for value in watched)
        # The module reads no hidden states. It may be an embedding of positions or of n-grams.
        return bool(_attempt(partial(self._matches_plain_batch, output, plain.output)))

    def _matches_plain_batch(self, output: Any, plain_output: Any) -> bool:
        signature = Signature({}, output_axes(plain_output, *_INDICES.shape))
        order = self._indices.new_empty(_ROW_LENGTH)
        order[self._indices.flatten()] = torch.arange(_INDICES.size, device=order.device)
        return self._same(output, signature.joined([plain_output], [self._indices], order))

    def _output(self, module: nn.Module, arguments: Arguments, mixer: Mixer | None) -> Any:
        """Run a module on the packed row, from inside its own hook."""
        with in_layout(self._row, _ROW_LENGTH):
            if mixer is None:
                return _forward(module, arguments)
            output = _forward(module, mixer.before(module, *arguments) or arguments)
            joined = mixer.after(module, (), output)
            return output if joined is None else joined

    def _same(self, output: Any, expected: Any) -> bool:
        got = dict(leaves(output))
        for path, (want, dim) in _by_token(expected).items():
            pair = torch.stack([got[path] - want, want]).float().movedim(dim + 1, 1)
            error, size = pair.reshape(2, _ROW_LENGTH, -1).norm(dim=-1).amax(dim=1)
            if not error <= _TOLERANCE * self._conditions.precision * size:
                return False
        return True


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a module's children, but look inside lists and inside whole transformers models."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or is_transformers_model(child):
            yield from _parts(child)
        else:
            yield child


def _by_token(value: Any) -> dict[Any, tuple[Tensor, int]]:
    """Return the real-valued tensors that have values for each token, with that dimension."""
    return {
        path: (leaf, leaf.shape.index(_ROW_LENGTH))
        for path, leaf in leaves(value)
        if isinstance(leaf, Tensor) and leaf.is_floating_point()
        if leaf.shape.count(_ROW_LENGTH) == 1
    }


def _forward(module: nn.Module, arguments: Arguments) -> Any:
    """Call a module without its hooks, on copies, since it may change its inputs in place."""
    states = {
        path: leaf.clone()
        for path, leaf in leaves(arguments)
        if isinstance(leaf, Tensor) and leaf.is_floating_point()
    }
    args, kwargs = with_leaves(arguments, states)
    return module.forward(*args, **kwargs)


def _attempt(function: Callable[[], Any]) -> Any:
    """Return a function's result, or None if the model's code fails on what it was given."""
    try:
        return function()
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None
