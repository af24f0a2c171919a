"""Has TRL's fused head score only the tokens that predict a label, on a CPU too.

On a GPU that head picks those tokens by itself. On a CPU it scores every position of the padded
batch, which can take longer than the whole packed backbone.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep._model.attention.masks import LayoutMask
from lockstep._model.targets import IGNORE_INDEX


@dataclass(frozen=True)
class Labelled:
    """Which tokens of a batch predict a label, without the last column, which predicts none."""

    predicts: Tensor

    @classmethod
    def of(cls, kwargs: Mapping[str, Any]) -> "Labelled | None":
        """Return None unless this is a call of the fused head that the shortcut is right for."""
        ids, labels = kwargs.get("input_ids"), kwargs.get("labels")
        if not kwargs.get("fused_lm_head") or type(ids) is not Tensor or type(labels) is not Tensor:
            return None
        has_more_by_label = kwargs.get("shift_labels") is not None or any(
            isinstance(value, Tensor) and value.ndim > 2 for value in kwargs.values()
        )
        if isinstance(kwargs.get("attention_mask"), LayoutMask):  # The loader has packed the batch.
            return None
        if has_more_by_label or not ids.is_cpu or labels.shape != ids.shape:
            return None
        predicts = labels[:, 1:] != IGNORE_INDEX
        return cls(predicts) if predicts.any() else None

    def arguments(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Give the head its labels as one row."""
        return {
            **kwargs,
            "labels": None,
            "shift_labels": kwargs["labels"][:, 1:][self.predicts][None],
        }

    def pick(self, output: Any) -> Any:
        """Give the head the hidden states that go with that row."""
        output.last_hidden_state = output.last_hidden_state[:, :-1][self.predicts][None]
        return output

    def spread(self, output: Any) -> Any:
        """Give the head's results their usual shape, in which a token without a label has zeros."""
        for name, value in output.items():
            if isinstance(value, Tensor) and value.ndim == 2:
                zeros = torch.zeros_like(self.predicts, dtype=value.dtype)
                output[name] = zeros.masked_scatter(self.predicts, value)
        return output
