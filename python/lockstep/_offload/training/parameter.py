"""The tensors that stand for a trained weight and for its gradient."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from lockstep._offload.tensor import deferred
from lockstep._offload.tensor.offloaded import OffloadedTensor
from lockstep._offload.training.source import TrainingSource
from lockstep._offload.weight import Weight
from lockstep._upstream.torch.operators import Operator
from lockstep._upstream.torch.tensors import NO_TORCH_FUNCTION, tensor_without_memory

_REAL_GRAD: Any = torch.Tensor.grad


class TrainedTensor(OffloadedTensor):
    """An offloaded weight whose gradient goes into the training state, or a view of such a weight.

    The parameter's ``grad`` is None or an ``OffloadedGradient``, and never has values.
    """

    _streamer: TrainingSource
    _is_parameter = False

    def as_parameter(self, requires_grad: bool) -> torch.nn.Parameter:
        """Return this tensor as a parameter that hands on each gradient as soon as it arrives."""
        parameter: Any = torch.nn.Parameter(self)
        parameter._is_parameter = True
        parameter.register_post_accumulate_grad_hook(TrainedTensor._hand_on_gradient)
        return parameter.requires_grad_(requires_grad)  # type: ignore[no-any-return]

    @property
    def source(self) -> TrainingSource:
        """The object that serves this tensor's model."""
        return self._streamer

    @property
    def weight(self) -> Weight:
        """The weight that this tensor stands for."""
        return self._weight

    @property
    def offloading_ranks(self) -> int:
        """How many ranks share this weight. The checks of a model look for this name."""
        return self.source.ranks.size

    @property
    def grad(self) -> Any:
        """None, or a stand-in for the gradient. Assigning None clears the gradient."""
        if not self._is_parameter:
            return _REAL_GRAD.__get__(self)
        return OffloadedGradient.of(self) if self.source.has_gradient(self.weight) else None

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if not self._is_parameter:
            _REAL_GRAD.__set__(self, value)
        elif value is None:
            self.source.clear_gradient(self.weight, to_none=True)
        elif not (isinstance(value, OffloadedGradient) and value.parameter is self):
            raise RuntimeError(_gradient_message(self.weight))

    def value_from(self, weight: torch.Tensor) -> torch.Tensor:
        """Return this tensor's values, given those of the weight that it is a view or a copy of."""
        return deferred.apply(self._chain, weight)

    def _hand_on_gradient(self) -> None:
        if (gradient := _REAL_GRAD.__get__(self)) is not None:
            _REAL_GRAD.__set__(self, None)
            self.source.take_gradient(self.weight, gradient)

    @staticmethod
    def _no_memory_message(weight: Weight) -> str:
        return (
            f"{weight.name} is offloaded, so it has no memory to save or to point at\n"
            "hint: save with model.save_pretrained and optimizer.save_checkpoint; "
            "weight.clone() gives an ordinary tensor"
        )

    def _refuse_change(self) -> NoReturn:
        raise RuntimeError(
            f"{self.weight.name} is offloaded, so only offload_optimizer can change it\n"
            "hint: train with lockstep.offload_optimizer, and resume with its load_checkpoint; "
            "choose the dtype and the device when you offload; for any other change, such as "
            "resize_token_embeddings, change the model in memory, save it, and offload that"
        )


class OffloadedGradient(torch.Tensor):
    """Stands for a gradient that is in the training state. It can be zeroed, and nothing else.

    If ``grad`` were None instead, ``clip_grad_norm_`` and an ordinary optimizer would do nothing,
    and would not say so.
    """

    parameter: TrainedTensor

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def of(parameter: TrainedTensor) -> "OffloadedGradient":
        """Return the stand-in for a parameter's gradient."""
        error = _gradient_message(parameter.weight)
        gradient = tensor_without_memory(OffloadedGradient, parameter, parameter.device, error)
        gradient.parameter = parameter
        return gradient

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        gradient = next(_gradients_in([args, *(kwargs or {}).values()]))
        parameter = gradient.parameter
        if func is torch.ops.aten.detach.default:
            return OffloadedGradient.of(parameter)
        if func is torch.ops.aten.zero_.default:
            parameter.source.clear_gradient(parameter.weight, to_none=False)
            return gradient
        raise RuntimeError(_gradient_message(parameter.weight))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"OffloadedGradient({self.parameter.weight.name})"


def find_training_source(model: torch.nn.Module) -> TrainingSource | None:
    """Return the source of a model that was offloaded with ``train=True``, or None."""
    return next((p.source for p in model.parameters() if isinstance(p, TrainedTensor)), None)


def _gradients_in(value: Any) -> Iterator[OffloadedGradient]:
    if isinstance(value, OffloadedGradient):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _gradients_in(item)


def _gradient_message(weight: Weight) -> str:
    return (
        f"the gradient of {weight.name} is offloaded, so it cannot be read or changed by hand\n"
        "hint: train with lockstep.offload_optimizer; to clip, give it max_grad_norm or call its "
        "clip_grad_norm_, and to scale the gradients, scale the loss; in place of Trainer, use "
        "lockstep.PackedTrainer"
    )
