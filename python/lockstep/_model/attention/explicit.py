"""What the kernels with a backward pass of their own have in common.

Such a kernel returns the log-sum-exp of each query's scores beside the output. Its backward pass
computes the probabilities again from those, so it keeps no scores and no copies of keys.

The log-sum-exp also gives these kernels attention sinks. A sink is one more term in the softmax's
denominator, so it only scales the output. Given the scaled output and the log-sum-exp that includes
the sink, the ordinary backward pass returns the right gradients.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.attention.call import AttentionCall


class ExplicitKernel(ABC):
    """A kernel's plan for one call. It holds no states, so that checkpointing can free those.

    All states, outputs and their gradients have the shape [tokens, heads, size] and the call's
    dtype. The log-sum-exps have the shape [tokens, heads], and at least 32 bits.
    """

    # The kernel gets queries, keys and values of one size, which is a multiple of this number.
    size_multiple = 1

    def __init__(self, call: AttentionCall) -> None:
        self.scale: float = call.query.shape[-1] ** -0.5 if call.scale is None else call.scale
        size = max(call.key.shape[-1], call.value.shape[-1])
        self._size = size + -size % self.size_multiple

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """Return the output, as autograd's differentiable function of the arguments."""
        output: Tensor = _Explicit.apply(self, query, key, value, sinks)
        return output

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exps."""
        with _without_autocast(query):
            output, log_sums = self._forward(*map(self._padded, (query, key, value)))
        output = _narrowed(output, value)
        if sinks is None:
            return output, log_sums
        with_sinks = torch.logaddexp(log_sums, sinks.to(log_sums.dtype))
        return output.mul_((log_sums - with_sinks).exp()[..., None]), with_sinks

    def backward(
        self,
        gradient: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        output: Tensor,
        log_sums: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the gradients of the arguments of ``forward``, given that of its output."""
        padded = map(self._padded, (gradient, query, key, value, output))
        with _without_autocast(query):
            of_padded = self._backward(*padded, log_sums=log_sums)
        of_query, of_key, of_value = map(_narrowed, of_padded, (query, key, value))
        if sinks is None:
            return of_query, of_key, of_value, None
        products = (gradient * output).sum(-1, dtype=log_sums.dtype)
        of_sinks = -((sinks - log_sums).exp() * products).sum(0)
        return of_query, of_key, of_value, of_sinks.to(sinks.dtype)

    @abstractmethod
    def _forward(self, *states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exps of the queries, keys and values, without sinks."""

    @abstractmethod
    def _backward(self, *tensors: Tensor, log_sums: Tensor) -> tuple[Tensor, ...]:
        """Return the states' gradients, given the output's gradient, the states and the output."""

    def _padded(self, states: Tensor) -> Tensor:
        """Append zeros to each head, which change no score. MLA's narrow values need them."""
        missing = self._size - states.shape[-1]
        return nn.functional.pad(states, (0, missing)) if missing else states


def _without_autocast(states: Tensor) -> AbstractContextManager[object]:
    """Stop autocast from rounding the scores that a CPU computes by plain matrix products."""
    return torch.autocast("cpu", enabled=False) if states.is_cpu else nullcontext()


def _narrowed(padded: Tensor, original: Tensor) -> Tensor:
    size = original.shape[-1]
    return padded if padded.shape[-1] == size else padded[..., :size].contiguous()


def states_by_token(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    """Return a call's queries, keys and values in the form that an ``ExplicitKernel`` takes."""
    query, key, value = (
        states.squeeze(0).transpose(0, 1).to(call.dtype)
        for states in (call.query, call.key, call.value)
    )
    return query, key, value


class _Explicit(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: ExplicitKernel, *arguments: Any) -> Tensor:
        output, log_sums = kernel.forward(*arguments)
        context.save_for_backward(*arguments, output, log_sums)
        context.kernel = kernel
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.kernel.backward(gradients[0], *context.saved_tensors)
