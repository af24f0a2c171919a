"""Tensors whose values are computed only when an operation reads them."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lockstep._model.compiling import not_compiled
from lockstep._model.head.formula import Formula, trained_sources
from lockstep._model.head.sources import Gradients, Source
from lockstep._upstream.torch.autograd import retains_graph
from lockstep._upstream.torch.subclasses import (
    autograd_restored,
    empty_wrapper,
    replace_instances,
    without_subclass_overrides,
)

OperandGradients = dict[Source, Gradients]

# These functions and properties need no values.
_DESCRIBING = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.nelement, Tensor.__len__, Tensor.element_size),
    *(Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex, torch.is_complex),
    *(Tensor.get_device, Tensor.is_inference, torch.numel),
}
_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
# These functions concern a tensor's place in the autograd graph, and need no values either.
_OF_AUTOGRAD = {Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad}


class LazyTensor(Tensor):
    """A tensor in the shape of some logits, which becomes an ordinary tensor when it is read.

    Attributes:
        formula: The logits whose shape and dtype this tensor has.
        is_watched: Whether a hook or a caller expects the gradient to pass through this tensor.
    """

    formula: Formula
    is_watched = False
    _computed: Tensor | None = None

    @property
    def was_read(self) -> bool:
        """Whether the values exist. They may then have been changed in place."""
        return self._computed is not None

    def read(self) -> Tensor:
        """Return the ordinary tensor that stands for this one from now on."""
        if self._computed is None:
            with autograd_restored():  # The reader may be an operator's kernel.
                self._computed = self._compute()
        return self._computed

    def as_subclass(self, cls: Any) -> Any:
        return self.read().as_subclass(cls)  # torch does not consult __torch_function__ for this.

    def with_values(self, compute: Callable[[], Tensor]) -> Tensor:
        """Return an ordinary tensor that a function computes, whose gradient goes to this one."""
        values: Tensor = _Compute.apply(self, compute)
        return values

    def _compute(self) -> Tensor:
        raise NotImplementedError

    def _described(self) -> Tensor:
        """Return this tensor, or its values if their shape or ``requires_grad`` has changed."""
        values = self._computed
        if values is None or (values.shape, values.requires_grad) == (
            self.shape,
            self.requires_grad,
        ):
            return self
        return values

    @classmethod
    def _run(cls, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run a function that depends on the values of the lazy tensors among its arguments."""
        args, kwargs = replace_instances(LazyTensor, LazyTensor.read, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    @not_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _OF_AUTOGRAD:
            replace_instances(LazyTensor, _watch, (args, kwargs))
        elif func not in _DESCRIBING and not _is_description(func):
            return cls._run(func, args, kwargs)
        with without_subclass_overrides():
            args, kwargs = replace_instances(LazyTensor, LazyTensor._described, (args, kwargs))
            return func(*args, **kwargs)

    @classmethod
    @not_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Serve the callers in C++, such as the autograd engine when it adds two gradients."""
        return cls._run(func, args, kwargs or {})


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: LazyTensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _watch(tensor: LazyTensor) -> None:
    tensor.is_watched = True


def _is_description(func: Any) -> bool:
    """Report whether a function reads a property such as ``shape`` or ``requires_grad``."""
    if getattr(func, "__name__", None) != "__get__":
        return False
    descriptor = func.__self__
    name = (descriptor.fget if isinstance(descriptor, property) else descriptor).__name__  # type: ignore[union-attr]
    return name not in _PROPERTIES_WITH_VALUES


class LazyGradient(LazyTensor):
    """The gradient of lazy logits, which knows the gradients that it leads to.

    It travels back through the graph like any gradient, so the hooks of FSDP and DeepSpeed run in
    their usual order. If it reaches a source unread, its values are never needed.

    Attributes:
        of_operands: The gradients that the sources in the logits' formula have as a result.
    """

    of_operands: OperandGradients
    _terms: list[Callable[[], Tensor]]  # The values are the sum of these functions' results.

    @classmethod
    def of(
        cls, formula: Formula, of_operands: OperandGradients, *terms: Callable[[], Tensor]
    ) -> "LazyGradient":
        gradient = empty_wrapper(cls, formula.shape, formula.dtype, formula.device)
        gradient.formula, gradient.of_operands, gradient._terms = formula, of_operands, [*terms]
        return gradient

    def _compute(self) -> Tensor:
        with torch.no_grad():
            return reduce(torch.add, (term() for term in self._terms))

    @classmethod
    def _run(cls, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # The autograd engine adds the gradients that several losses give the same logits.
        is_sum = func is torch.ops.aten.add.Tensor and not kwargs
        total = _lazy_sum(*args) if is_sum else None
        return super()._run(func, args, kwargs) if total is None else total


def _lazy_sum(first: Any, second: Any) -> LazyGradient | None:
    """Add two unread gradients of the same logits. Their ``of_operands`` are used up."""
    if not isinstance(first, LazyGradient):
        return None
    formula = first.formula
    one, other = known_gradients(first, formula), known_gradients(second, formula)
    if one is None or other is None or one is other:
        return None
    totals = {source: one.pop(source) for source in trained_sources(formula.expression)}
    for source, gradients in totals.items():
        for total, part in zip(gradients, other.pop(source), strict=True):
            if total is not None and part is not None:
                total.add_(part)
    return LazyGradient.of(formula, totals, *first._terms, *second._terms)


def known_gradients(gradient: Tensor, formula: Formula) -> OperandGradients | None:
    """Return what a gradient leads to, if it was made for these logits and cannot have changed."""
    if not isinstance(gradient, LazyGradient) or gradient.formula is not formula:
        return None
    is_whole = all(source in gradient.of_operands for source in trained_sources(formula.expression))
    return gradient.of_operands if is_whole and not gradient.was_read else None


def take_state(ctx: Any) -> Any:
    """Return ``ctx.state`` in a backward pass, and free it as autograd frees saved tensors."""
    if (state := ctx.state) is None:
        raise RuntimeError(
            "Trying to backward through the graph a second time, after the head's inputs were freed"
            "\nhint: pass retain_graph=True to the first backward pass"
        )
    if not retains_graph():
        ctx.state = None
    return state
