"""NEFTune for batches whose lines are not samples."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def noisy_embeddings(model: Any, alpha: float | None, batch: Mapping[str, Any]) -> Iterator[None]:
    """Add the noise that each sample would get alone, which shrinks with its own length.

    transformers scales it by the width of the batch, which for a packed one is far too much.
    """
    if alpha is None:
        yield
        return
    samples = batch["seq_idx"].long()
    tokens = batch.get("attention_mask", torch.ones_like(samples)).flatten().float()
    lengths = torch.bincount(samples.flatten(), tokens)[samples]

    def add_noise(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        # A decoder that shares the embeddings has tokens of its own.
        own = output.shape[:2] == lengths.shape
        length = lengths[..., None].to(output.device) if own else output.shape[1]
        size = alpha / (length * output.shape[-1]) ** 0.5
        return output + (torch.empty_like(output).uniform_(-1, 1) * size).to(output.dtype)

    with model.get_input_embeddings().register_forward_hook(add_noise):
        yield
