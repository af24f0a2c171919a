"""Makes TRL's fused head score only the tokens that predict a label, on a CPU too.

On a GPU that head picks those tokens by itself. On a CPU it scores every token of the padded batch,
which can take longer than the whole packed backbone. The results are the same either way.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep._model.attention.masks import LayoutMask
from lockstep._model.targets import IGNORE_INDEX

# The keyword argument with which TRL's trainers ask a model for its fused head.
FUSED_HEAD = "fused_lm_head"


@dataclass(frozen=True)
class PredictingTokens:
    """The tokens of a batch that predict a label.

    Attributes:
        mask: Which tokens those are. It lacks the batch's last column, which predicts nothing.
    """

    mask: Tensor

    @classmethod
    def of(cls, kwargs: Mapping[str, Any]) -> "PredictingTokens | None":
        """Return the tokens if a call uses the fused head, and the head can be given only those."""
        ids, labels = kwargs.get("input_ids"), kwargs.get("labels")
        if not kwargs.get(FUSED_HEAD) or type(ids) is not Tensor or type(labels) is not Tensor:
            return None
        if isinstance(kwargs.get("attention_mask"), LayoutMask):  # The loader has packed the batch.
            return None
        # The head may line such inputs up with the labels, so the labels must keep their shape.
        has_other_targets = kwargs.get("shift_labels") is not None or any(
            isinstance(value, Tensor) and value.ndim > 2 for value in kwargs.values()
        )
        if has_other_targets or not ids.is_cpu or labels.shape != ids.shape:
            return None
        mask = labels[:, 1:] != IGNORE_INDEX
        return cls(mask) if mask.any() else None

    def pick_labels(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the model's arguments, with the labels of these tokens in one row."""
        return {**kwargs, "labels": None, "shift_labels": kwargs["labels"][:, 1:][self.mask][None]}

    def pick_states(self, output: Any) -> Any:
        """Return the backbone's output, with the hidden states of these tokens in one row."""
        output.last_hidden_state = output.last_hidden_state[:, :-1][self.mask][None]
        return output

    def restore_shape(self, output: Any) -> Any:
        """Give the head's results their usual shape, with zeros for the tokens without a label."""
        for name, value in output.items():
            if isinstance(value, Tensor) and value.ndim == 2:
                zeros = torch.zeros_like(self.mask, dtype=value.dtype)
                output[name] = zeros.masked_scatter(self.mask, value)
        return output
