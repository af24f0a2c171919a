"""The tokens of a packed row for which a model's last layer must compute its outputs."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.bounds import outside_inference_mode
from lockstep._model.segments import Indices


@dataclass(frozen=True)
class LastLayer:
    """The parts of a model's last layer whose work can be skipped for a token.

    Attributes:
        attention: The module that calls the attention function.
        modules: The modules that treat each token separately afterwards, in the order of their
            calls. None of them contains another.
    """

    attention: nn.Module
    modules: tuple[nn.Module, ...]


@dataclass(frozen=True, eq=False)
class ChosenTokens:
    """The only tokens whose last hidden states the caller reads.

    Attributes:
        indices: The tokens' indices in the packed row, in ascending order.
        row_length: The number of all tokens in the row.
        filling: The value that takes the place of each output that is skipped.
    """

    layer: LastLayer
    indices: Indices
    row_length: int
    filling: int = 0
    _on_devices: dict[torch.device, Tensor] = field(default_factory=dict)

    def pick(self, values: Tensor, dim: int) -> Tensor:
        """Return the chosen tokens' values. Any dimension before ``dim`` must have the size 1."""
        picked: Tensor = _Pick.apply(values.flatten(0, dim), self)
        return picked.view(*values.shape[:dim], *picked.shape)

    def put_back(self, values: Tensor, dim: int) -> Tensor:
        """Undo ``pick``, and give the other tokens the filling."""
        row: Tensor = _PutBack.apply(values.flatten(0, dim), self, self.filling)
        return row.view(*values.shape[:dim], *row.shape)

    @outside_inference_mode
    def indices_on(self, device: torch.device) -> Tensor:
        """Return the indices on a device, to which they are copied once."""
        if device not in self._on_devices:
            self._on_devices[device] = torch.from_numpy(self.indices).to(device, non_blocking=True)
        return self._on_devices[device]


# Unlike torch's own indexing, these two functions save no tensor for the backward pass. A saved
# tensor would make checkpointing recompute the layer at another moment than on a rank that skips
# nothing, and ZeRO-3 would then gather the weights in another order.


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, row: Tensor, chosen: ChosenTokens) -> Tensor:
        context.chosen = chosen
        return row.index_select(0, chosen.indices_on(row.device))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _PutBack.apply(gradients[0], context.chosen, 0), None


class _PutBack(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, chosen: ChosenTokens, filling: int) -> Tensor:
        context.chosen = chosen
        row = values.new_full((chosen.row_length, *values.shape[1:]), filling)
        return row.index_copy_(0, chosen.indices_on(values.device), values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _Pick.apply(gradients[0], context.chosen), None, None
