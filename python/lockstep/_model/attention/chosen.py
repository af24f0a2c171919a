"""The tokens of a packed row for which a model's last layer must compute its outputs."""

from dataclasses import dataclass, field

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
        picked = values.flatten(0, dim).index_select(0, self._indices_on(values.device))
        return picked.view(*values.shape[:dim], *picked.shape)

    def put_back(self, values: Tensor, dim: int) -> Tensor:
        """Undo ``pick``, and give the other tokens the filling."""
        row = values.new_full((self.row_length, *values.shape[dim + 1 :]), self.filling)
        row.index_copy_(0, self._indices_on(values.device), values.flatten(0, dim))
        return row.view(*values.shape[:dim], *row.shape)

    @outside_inference_mode
    def _indices_on(self, device: torch.device) -> Tensor:
        if device not in self._on_devices:
            self._on_devices[device] = torch.from_numpy(self.indices).to(device, non_blocking=True)
        return self._on_devices[device]
