"""NEFTune's embedding noise, for batches in which a row may hold many samples."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def noisy_embeddings(model: Any, alpha: float | None, batch: Mapping[str, Any]) -> Iterator[None]:
    """Add to each sample's embeddings the noise that the sample would get in a batch of its own.

    NEFTune divides the noise by the square root of the sample's length. transformers takes the
    batch's width for that length, which for a packed batch would make the noise far too weak.
    """
    if alpha is None:
        yield
        return
    sample_numbers = batch["seq_idx"].long()
    is_token = batch.get("attention_mask", torch.ones_like(sample_numbers))
    lengths = torch.bincount(sample_numbers.flatten(), is_token.flatten().float())[sample_numbers]

    def add_noise(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        # A decoder may share the embedding layer, and calls it with tokens of another shape.
        is_input = output.shape[:2] == lengths.shape
        length = lengths[..., None].to(output.device) if is_input else output.shape[1]
        scale = alpha / (length * output.shape[-1]) ** 0.5
        return output + (torch.empty_like(output).uniform_(-1, 1) * scale).to(output.dtype)

    with model.get_input_embeddings().register_forward_hook(add_noise):
        yield
