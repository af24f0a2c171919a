"""Logits that record the operations on them, and compute their values only if those are read."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from lockstep._model.head.formula import Formula
from lockstep._model.head.lazy import LazyGradient, LazyTensor, known_gradients, take_state
from lockstep._model.head.operations import Operation, indices_of_parts, recognize
from lockstep._model.head.scoring import cross_entropy
from lockstep._model.head.sources import Source
from lockstep._model.sandbox import separate_autograd
from lockstep._upstream.torch.autograd import is_in_function_forward
from lockstep._upstream.torch.subclasses import without_subclass_overrides
from lockstep._upstream.torch.tensors import tensor_without_memory

_NO_MEMORY = (
    "compiled code has asked for the memory of logits that Lockstep has not computed yet\n"
    "hint: pass it logits.as_subclass(torch.Tensor), which computes them"
)
_MISSED_CHANGE = (
    "an autograd function was given logits that have been changed in place through a view, and its "
    "gradient would miss that change\nhint: pass it logits.as_subclass(torch.Tensor)"
)


class _View(NamedTuple):
    """How lazy logits were made that share their memory with other lazy logits."""

    base: "LazyLogits"
    function: Callable[[Tensor], Tensor]
    node: Any


class LazyLogits(LazyTensor):
    """The output of a head, or the result of some recognized operations on that output.

    To autograd this is a tensor like any other, so wrappers can put their hooks on it.
    """

    _view: _View | None = None
    _followed: Any = None  # The node of the values that this tensor's gradient goes through.
    _aliases: "WeakValueDictionary[int, LazyLogits]"  # All lazy logits with the same memory.

    @staticmethod
    def of(source: Source, operands: Sequence[Tensor], device: torch.device) -> Tensor:
        """Return a source's output, which is on some device, connected to the source's operands."""
        rows = torch.arange(len(source.states), device=source.states.device)
        rows = rows.view(*operands[0].shape[:-1], 1)
        formula = Formula(source, rows, source.columns, source.dtype, device)
        logits: Tensor = _Project.apply(formula, *operands)
        return logits

    @classmethod
    def like(cls, formula: Formula) -> "LazyLogits":
        layout = torch.empty(formula.shape, dtype=formula.dtype, device="meta")
        with without_subclass_overrides():
            logits = tensor_without_memory(cls, layout, formula.device, _NO_MEMORY)
        logits.formula, logits._aliases = formula, WeakValueDictionary({id(logits): logits})
        return logits

    @property
    def was_read(self) -> bool:
        return super().was_read or (self._view is not None and self._view.base.was_read)

    def _compute(self) -> Tensor:
        values = self._values()
        self._followed = values.grad_fn
        return values

    def _values(self) -> Tensor:
        with contextlib.ExitStack() as modes:
            if self.requires_grad:  # The first reader's mode must not decide for later readers.
                modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.set_grad_enabled(self.requires_grad))
            if (view := self._view) is None:
                return self.with_values(self.formula.compute)
            if view.node is self.grad_fn and not self.is_watched:
                return view.function(view.base.read())
            # A hook or an autograd function has been attached, which the gradient must not bypass.
            if view.base.was_read:
                return self.with_values(lambda: view.function(view.base.read()).clone())
            return self.with_values(self.formula.compute)

    @classmethod
    def _run(cls, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        first = args[0] if args else kwargs.get("input")
        if not isinstance(first, LazyLogits):
            return super()._run(func, args, kwargs)
        if not first.was_read and (result := first._run_lazily(func, args, kwargs)) is not None:
            return result
        if first._has_missed_a_change() and is_in_function_forward():
            raise RuntimeError(_MISSED_CHANGE)
        result = super()._run(func, args, kwargs)
        if torch.is_grad_enabled() and first._has_missed_a_change():
            for alias in list(first._aliases.values()):
                alias._followed = alias.read().grad_fn
                _FollowChange.apply(alias, alias.read())
        return result

    def _has_missed_a_change(self) -> bool:
        """Report whether the values were changed in place since this tensor last followed them."""
        return self.read().grad_fn is not self._followed

    def _run_lazily(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return a function's result if that is possible without all the values, or else None."""
        if func is nn.functional.cross_entropy:
            return cross_entropy(*args, **kwargs)
        if args and (indices := indices_of_parts(func, self.formula, args[1:], kwargs)):
            return tuple(self[index] for index in indices)
        is_binary = len(args) > 1 and isinstance(args[1], LazyLogits) and not args[1].was_read
        operands, others = args[: 1 + is_binary], args[1 + is_binary :]
        operation = recognize(func, [each.formula for each in operands], others, kwargs)
        if operation is None:
            return None
        if operation.formula is None:
            return self
        is_detached = func in (Tensor.detach, torch.detach)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_detached):
            result = _Record.apply(operation, *operands)
        if operation.is_view:
            result._view = _View(self, operation.function, result.grad_fn)
            if result.requires_grad:
                result._aliases = self._aliases
                self._aliases[id(result)] = result
        return result


class _Project(torch.autograd.Function):
    """Returns the output of a source as lazy logits."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, *operands: Tensor) -> Tensor:
        # Activation checkpointing would expect saved tensors to be saved again when it repeats the
        # head, which is then no longer lazy.
        ctx.state = formula, operands
        ctx.set_materialize_grads(False)
        return LazyLogits.like(formula)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        formula, operands = take_state(ctx)
        source, known = formula.expression, known_gradients(gradient, formula)
        source.refuse_changed_operands()
        source.usage.note_head_gradient(is_whole=known is None)
        if known is None:
            of_states, *of_weights = source.whole_gradients(operands, gradient.flatten(0, -2))
        else:
            of_states, *of_weights = known.pop(source)
        return None, None if of_states is None else of_states.view(operands[0].shape), *of_weights


class _Record(torch.autograd.Function):
    """Applies a recognized operation to lazy logits."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, *operands: LazyLogits) -> Tensor:
        assert operation.formula
        ctx.state = operation, operands
        ctx.set_materialize_grads(False)
        return LazyLogits.like(operation.formula)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        operation, operands = take_state(ctx)
        compute = cache(partial(_differentiate, operation, operands, gradient))
        if (known := known_gradients(gradient, operation.formula)) is None:
            return None, *compute()
        return None, *(
            LazyGradient.of(operand.formula, known, lambda i=i: compute()[i])  # type: ignore[misc]
            for i, operand in enumerate(operands)
        )


def _differentiate(
    operation: Operation, operands: Sequence[LazyLogits], gradient: Tensor
) -> tuple[Tensor, ...]:
    """Return the ordinary gradients of an operation's operands, given that of its result."""
    gradient = gradient.read() if isinstance(gradient, LazyTensor) else gradient
    is_recorded = torch.is_grad_enabled()
    with separate_autograd():
        inputs = [
            torch.zeros((), dtype=each.dtype, device=each.device).expand(each.shape)
            if operation.is_linear
            else each.with_values(each.formula.compute)
            for each in operands
        ]
        result = operation.function(*(each.requires_grad_() for each in inputs))
        return torch.autograd.grad(result, inputs, gradient, create_graph=is_recorded)


class _FollowChange(torch.autograd.Function):
    """Sends later gradients of lazy logits through a change that was made to their values in place.

    A user's autograd function would otherwise connect to the logits as they were before the change,
    because ``Function.apply`` does not consult ``__torch_function__``.
    """

    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, values: Tensor) -> Tensor:
        ctx.mark_dirty(logits)
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
