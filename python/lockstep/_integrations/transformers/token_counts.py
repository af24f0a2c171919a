"""Counts the tokens that a step trains on, for the logs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def tokens_in_step(trainer: Any, batches: Sequence[Mapping[str, Any]]) -> int:
    """Count the tokens of a step's samples on all ranks, without padding or filler.

    The counts of Trainer and its subclasses are wrong on the loader's batches. They include filler,
    count a shared token only once, and miss an end-of-text token that is also the pad token.
    """
    local = torch.as_tensor(sum(map(_tokens_in, batches)), device=trainer.args.device)
    return int(trainer.accelerator.gather(local).sum() // trainer.get_tp_size())


def _tokens_in(batch: Mapping[str, Any]) -> Tensor | int:
    if batch["is_filler"]:
        return 0
    if "attention_mask" in batch:
        return torch.count_nonzero(batch["attention_mask"])
    if "cu_seq_lens_q" not in batch:  # The samples are shared or cut, and have no padding.
        return int(batch.get("seq_idx", batch["input_ids"]).numel())
    # The padding that align adds repeats a position, on every axis that positions have.
    positions = batch["position_ids"].flatten(0, -2)
    is_padding = ((positions.diff() == 0) & (positions[:, 1:] > 0)).all(dim=0)
    return int(positions.shape[1]) - torch.count_nonzero(is_padding)
