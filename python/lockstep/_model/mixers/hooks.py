"""The hooks that give a mixer the layout of the call that it runs in.

Many layers pass their mixers nothing but hidden states, so the layout cannot travel in a mask. The
backbone's hooks keep the layout in a ``CallState``, and each checkpoint takes the layout along for
its recomputation.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from lockstep._model.attention.masks import LayoutMask, PackedRow
from lockstep._model.bounds import PACKING_KEYS
from lockstep._model.call_state import CallState, install_once
from lockstep._model.compiling import not_compiled
from lockstep._model.compiling.handles import handle_for, value_of
from lockstep._model.mixers.arguments import Arguments, Signature, leaves, with_leaves
from lockstep._model.mixers.compiled import (
    LAYOUT_ARGUMENT,
    CompiledForward,
    current,
    first_argument,
)
from lockstep._model.mixers.rectangles import Rectangles
from lockstep._model.scans import following
from lockstep._upstream.sharding import shards_children
from lockstep._upstream.torch.autograd import is_in_backward
from lockstep._upstream.transformers import checkpoint_attributes

# The attribute in which a backbone holds its mixers.
_ATTRIBUTE = "_lockstep_mixers"


@dataclass
class _Call:
    """One packed call of a backbone, or one recomputation of a part of that call.

    Attributes:
        tokens: The length of the packed row.
        mixer: The mixer that is running. Any mixer inside that one does nothing.
        arguments: The arguments that the running mixer was given for the packed row.
        cleanup: What must be undone when that mixer ends.
    """

    row: PackedRow
    tokens: int
    mixer: "Mixer | None" = None
    arguments: Arguments | None = None
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @cached_property
    def handle(self) -> Tensor:
        return handle_for((self.row, self.tokens))


_call = CallState[_Call | None]()
# The mixers that do nothing in the current context, because a search is examining them again.
ignored = CallState[Collection["Mixer"]]()


def _update_current() -> None:
    """Show traced code the layout that this thread's mixers would get now."""
    call = _call.get()
    current.layout = call.handle if call and not call.mixer else None


@contextlib.contextmanager
def _holding(call: _Call | None) -> Iterator[None]:
    try:
        with _call.holding(call):
            _update_current()
            yield
    finally:
        _update_current()


class Mixer:
    """The hooks on one mixer. They are methods, so a copy of the model has its own.

    Attributes:
        signature: How to run the mixer on each sample apart, or None if it follows the segments.
    """

    def __init__(self, signature: Signature | None) -> None:
        self.signature = signature
        self._last_shapes: list[torch.Size] = []  # of the arguments in the last packed call
        self._forward: CompiledForward | None = None
        self._handles: list[RemovableHandle] = []

    def install(self, module: nn.Module) -> None:
        # These hooks lie inside those with which FSDP and ZeRO-3 gather the mixer's weights.
        self._handles = [
            module.register_forward_pre_hook(self.before, with_kwargs=True),
            module.register_forward_hook(self.after, prepend=True, always_call=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self._forward:
            self._forward.remove()

    # torch.compile traces these two hooks. They add no graph break once the mixer has had its
    # first packed call, which the check makes.

    def before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            if current.layout is not None and module.forward is self._forward:
                return args, {**kwargs, LAYOUT_ARGUMENT: current.layout}
            if not _call.in_use:
                return None
        return self._enter(module, Arguments(args, kwargs))

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        is_running = current.layout is None and _call.in_use
        return self._exit(module, output) if is_running else None

    def _run_packed(
        self, module: nn.Module, layout: tuple[PackedRow, int], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Do the work of both hooks and of the mixer, for a compiled graph."""
        with in_layout(*layout):
            args, kwargs = self._enter(module, Arguments(args, kwargs)) or (args, kwargs)
            return self._exit(module, module.forward(*args, **kwargs))

    @not_compiled
    def _enter(self, module: nn.Module, arguments: Arguments) -> Arguments | None:
        if (call := _call.get()) is None:
            self._refuse_lost_layout(module, arguments)
            return None
        if call.mixer or self in (ignored.get() or ()):
            return None
        if call.row.on_use:
            call.row.on_use()
        call.mixer, call.arguments, self._last_shapes = self, arguments, _shapes(arguments)
        _update_current()
        if self.signature is None:
            call.cleanup.enter_context(following(module, call.row))
            return None
        # Traced code keeps a mask of ones, which the model replaces by None in any other call.
        ones = {
            path: None
            for path, value in _tensors(arguments).items()
            if value.dtype == torch.bool and value.shape == (1, call.tokens)
            if path not in self.signature.inputs
        }
        call.arguments = arguments = with_leaves(arguments, ones)
        first = _rectangles(module, call).indices[0]
        return self.signature.for_rectangle(arguments, 0, first, call.tokens)

    def _refuse_lost_layout(self, module: nn.Module, arguments: Arguments) -> None:
        """Raise an error if a checkpoint that Lockstep does not know is repeating a packed call."""
        if _shapes(arguments) != self._last_shapes:
            return
        if is_in_backward():
            raise RuntimeError(
                f"a {type(module).__name__} is recomputed without the layout of its packed row\n"
                "hint: checkpoint with gradient_checkpointing_enable or torch's checkpoint_wrapper"
            )
        self._last_shapes = []

    @not_compiled
    def _exit(self, module: nn.Module, output: Any) -> Any:
        if (call := _call.get()) is None or call.mixer is not self:
            return None
        try:
            # There is no output after an error, such as the one that ends a recomputation early.
            if output is None:
                return None
            if self.signature:
                rectangles = _rectangles(module, call)
                later = range(1, len(rectangles.indices))
                outputs = [output, *(self._run(module, call, rectangles, n) for n in later)]
                output = self.signature.joined(outputs, rectangles.indices, rectangles.order)
            if self._handles and self._forward is None:
                suits = _returns_states(call.arguments, output) and not shards_children(module)
                self._forward = CompiledForward(module, self._run_packed, suits_operator=suits)
            return output
        finally:
            call.mixer = call.arguments = None
            _update_current()
            call.cleanup.close()

    def _run(self, module: nn.Module, call: _Call, rectangles: Rectangles, number: int) -> Any:
        """Run the mixer on one of the rectangles after the first, which was the call's own."""
        signature, row_length = self.signature, call.tokens
        assert signature
        tensors = _tensors(call.arguments)
        # The function must not hold the tensors, which an enclosing checkpoint wants to free.
        paths, template = list(tensors), with_leaves(call.arguments, dict.fromkeys(tensors))

        def run(*values: Tensor) -> Any:
            packed = with_leaves(template, dict(zip(paths, values, strict=True)))
            indices = rectangles.indices[number]
            args, kwargs = signature.for_rectangle(packed, number, indices, row_length)
            return module.forward(*args, **kwargs)

        if number < rectangles.kept or not torch.is_grad_enabled():
            return run(*tensors.values())
        return checkpoint(run, *tensors.values(), use_reentrant=False)


def _rectangles(module: nn.Module, call: _Call) -> Rectangles:
    device = next(iter(_tensors(call.arguments).values())).device
    return Rectangles.of(call.row, device, is_fixed=shards_children(module))


def _tensors(arguments: Arguments | None) -> dict[Any, Tensor]:
    return {path: value for path, value in leaves(arguments) if isinstance(value, Tensor)}


def _returns_states(arguments: Arguments | None, output: Any) -> bool:
    """Report whether a call has returned nothing but a tensor like its first argument."""
    assert arguments
    states = first_argument(*arguments)
    is_states = isinstance(states, Tensor) and states.is_floating_point()
    return is_states and isinstance(output, Tensor) and output.shape == states.shape


def _shapes(arguments: Arguments) -> list[torch.Size]:
    return [tensor.shape for tensor in _tensors(arguments).values()]


def mixers_of(backbone: nn.Module) -> dict[nn.Module, Mixer]:
    """Return the mixers that have been found in a backbone."""
    mixers: dict[nn.Module, Mixer] = vars(backbone).get(_ATTRIBUTE, {})
    return mixers


def layer_run_apart(backbone: nn.Module) -> str | None:
    """Return the class name of any mixer that runs on each sample apart."""
    mixers = mixers_of(backbone).items()
    return next((type(module).__name__ for module, mixer in mixers if mixer.signature), None)


def set_mixers(backbone: nn.Module, mixers: dict[nn.Module, Mixer]) -> None:
    """Record a backbone's mixers, and have its later calls pass their layouts to them."""
    vars(backbone)[_ATTRIBUTE] = mixers
    if mixers:
        install_once(backbone, _before_backbone, before=True, with_kwargs=True)
        install_once(backbone, _after_backbone, before=False, always_call=True)


@not_compiled
def begin_call(backbone: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give any mixers the layout of a packed call, and return the arguments for that call.

    The backbone's own hook does this, unless a hook that runs later makes the call a packed one.
    """
    if not mixers_of(backbone):
        return kwargs
    _end_call()
    mask: LayoutMask = kwargs["attention_mask"]
    _call.put(_Call(mask.row, mask.shape[1]))
    _update_current()
    return _prepare(backbone, kwargs)


def forward_packed(backbone: nn.Module, /, **kwargs: Any) -> Any:
    """Run a packed call without the backbone's hooks, as a check inside such a hook must."""
    mask: LayoutMask = kwargs["attention_mask"]
    with in_layout(mask.row, mask.shape[1]):
        return backbone.forward(**_prepare(backbone, kwargs) if mixers_of(backbone) else kwargs)


def _prepare(backbone: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Make the backbone's checkpoints keep the layout, and return the packed call's arguments."""
    for module, name in checkpoint_attributes(backbone):
        if not isinstance(getattr(module, name), _KeepingLayout):
            setattr(module, name, _KeepingLayout(getattr(module, name)))
    # The model's own code must take the row for one sample. A mixer would multiply its inputs by
    # the mask's counts of shared tokens, and would read boundaries that know nothing of segments.
    others = {name: value for name, value in kwargs.items() if name not in PACKING_KEYS}
    return others | {"attention_mask": kwargs["attention_mask"].without_counts()}


@contextlib.contextmanager
def in_layout(row: PackedRow, tokens: int) -> Iterator[None]:
    """Give a layout to the mixers that run inside a block."""
    call = _Call(row, tokens)
    with _holding(call), call.cleanup:
        yield


def without_layout() -> contextlib.AbstractContextManager[None]:
    """Have the mixers run as they are inside a block, even in the middle of a packed call."""
    return _holding(None)


def _before_backbone(backbone: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(kwargs.get("attention_mask"), LayoutMask):
        return args, begin_call(backbone, kwargs)
    return _after_backbone()  # An interrupt may have left the last call's layout behind.


def _after_backbone(*_: Any) -> None:
    if _call.in_use:
        _end_call()


@not_compiled
def _end_call() -> None:
    if call := _call.take():
        call.cleanup.close()
    _update_current()


@dataclass(frozen=True)
class _KeepingLayout:
    """Takes the place of a module's checkpoint, and gives the recomputation the call's layout."""

    checkpoint: Callable[..., Any]

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if current.layout is not None:
            function = partial(_run_in_layout, current.layout, function)
        return self.checkpoint(function, *args, **kwargs)


def _run_in_layout(
    layout: Tensor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling() and current.layout is not None:
        return function(*args, **kwargs)  # A compiled checkpoint saves the layout as an input.
    with in_layout(*value_of(layout)):
        return function(*args, **kwargs)
