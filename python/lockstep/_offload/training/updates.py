"""Runs one of PyTorch's element-wise optimizers on a part of a weight."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

State = dict[str, Any]

# The trial weight is large enough for optimizers that treat small tensors as a special case.
_TRIAL_SHAPE = (64, 256)
_TRIAL_STEPS = 3
# If the user gives one of these options, the user has chosen the optimizer's implementation.
_IMPLEMENTATION_OPTIONS = {"capturable", "differentiable", "foreach", "fused"}


class UpdateRule:
    """An optimizer's class and the arguments of its constructor.

    Args:
        like: A tensor with the dtype and the device of the master weights.

    Attributes:
        defaults: The options of a group of parameters that sets none itself.
    """

    def __init__(
        self, kind: type[torch.optim.Optimizer], arguments: Mapping[str, Any], like: Tensor
    ) -> None:
        self.name = kind.__name__
        self._kind, self._arguments, self._like = kind, arguments, like
        self.defaults: State = kind([like.new_zeros(2, 2)], **arguments).defaults
        self._overrides: State = {}
        if "fused" in self.defaults and not _IMPLEMENTATION_OPTIONS & arguments.keys():
            # A fused kernel passes over the state once, and needs no temporary tensors.
            self._overrides = {"fused": True}
            try:
                self.example_state(self.defaults)
            except RuntimeError:  # PyTorch has no such kernel for this device.
                self._overrides = {}

    def apply(self, options: State, weights: Tensor, gradient: Tensor, state: State) -> State:
        """Update weights in place, and return their new state. An empty state starts afresh."""
        weights = weights.detach()
        weights.grad = gradient
        group = {**options, **self._overrides, "params": [weights]}
        optimizer = self._kind([group], **self._arguments)
        if state:
            optimizer.state[weights] = state
        optimizer.step()
        return dict(optimizer.state[weights])

    def example_state(self, options: State) -> State:
        """Return the state that a step leaves for two weights."""
        return self.apply(options, self._like.new_ones(2), self._like.new_ones(2), {})

    def moment_names(self, options: State) -> list[str]:
        """Return the names of the moments that the optimizer keeps under a group's options."""
        state, weights = self.example_state(options), self._like.new_empty(2)
        return [name for name, value in state.items() if is_moment(value, weights)]

    def require_element_wise(self, options: State) -> None:
        """Raise unless a matrix gets the same update as its flattened halves do separately."""
        problem = "a weight's update depends on the other weights of its tensor"
        options = options | {"lr": 0.01}  # A schedule may start from a learning rate of zero.
        draw = torch.Generator().manual_seed(0)
        values = torch.randn(1 + _TRIAL_STEPS, *_TRIAL_SHAPE, generator=draw)
        first, *gradients = (values * torch.linspace(0.1, 2, _TRIAL_SHAPE[0])[:, None]).to(
            self._like
        )

        def trained(weights: Tensor, gradients: list[Tensor]) -> Tensor:
            weights, state = weights.clone(), dict[str, Any]()
            for gradient in gradients:
                state = self.apply(options, weights, gradient.clone(), state)
            tensors = [value for value in state.values() if torch.is_tensor(value)]
            if any(each.numel() > 1 and not is_moment(each, weights) for each in tensors):
                raise ValueError("its state does not have one value for each weight")
            return weights.flatten()

        try:
            whole = trained(first, gradients)
            halves = [
                trained(first.view(2, -1)[half], [each.view(2, -1)[half] for each in gradients])
                for half in range(2)
            ]
            if torch.allclose(whole, torch.cat(halves), rtol=1e-5, atol=1e-6):
                return
        except (TypeError, ValueError, RuntimeError) as error:
            problem = str(error)
        raise ValueError(
            f"{self.name} cannot update a weight one part at a time: {problem}\n"
            "hint: use an element-wise optimizer, such as AdamW, SGD, RMSprop or Adagrad"
        )


class Update(NamedTuple):
    """An optimizer's step for one weight, as it was when the user took the step.

    Attributes:
        options: A copy of the options of the weight's group, such as the learning rate.
        factor: The number by which the stored gradient is multiplied, which includes clipping.
    """

    rule: UpdateRule
    options: State
    factor: float


def options_of(group: State) -> State:
    """Return a copy of a group's options, which later changes to the group do not reach."""
    return copy.deepcopy({name: value for name, value in group.items() if name != "params"})


def is_moment(value: Any, weights: Tensor) -> bool:
    """Report whether an entry of an optimizer's state has one value for each weight."""
    return torch.is_tensor(value) and (value.shape, value.dtype) == (weights.shape, weights.dtype)
