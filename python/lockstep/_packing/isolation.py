"""Tests, by running it, whether a model keeps packed samples apart."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from lockstep._packing.collator import PackedCollator

Collate = Callable[[list[dict[str, Any]]], Mapping[str, Any]]

_STATEFUL_LAYERS = ("Mixer", "Conv1d", "DeltaNet", "Rglru", "RwkvSelfAttention", "LSTM", "GRU")

_SAMPLE_LENGTH = 12
# Differences, as shares of what replacing a sample's own tokens does to its outputs.
_ROUNDING = 1e-4  # always forgiven
_MOST_NOISE = 0.08  # the most that is forgiven in a model that proves to be noisy
_MOST_DRIFT = 0.2  # forgiven between inputs of different shapes, which use different kernels


def check_isolation(model: nn.Module, collate_fn: Collate | None = None) -> None:
    """Raise a RuntimeError that names the cause unless the model keeps packed samples apart.

    Packs three short samples, and checks that the middle one's outputs do not depend on its
    neighbours or on its place. This takes five forward passes, and changes no weights, gradients,
    training mode or random state. Call it once the model is on the device that it will train on,
    since that chooses the attention kernel, and on all ranks if the model is sharded.

    Args:
        model: A causal language model that returns logits or hidden states for every token.
        collate_fn: Packs rows into the model's arguments. By default ``PackedCollator``.
    """
    collate = collate_fn or PackedCollator()
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module  # whose forward pass does not wait for other ranks
    embedding = _embedding(model)
    device = embedding.weight.device
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(embedding.num_embeddings, 1000)  # image and audio tokens lie higher
    a, b, c, x = torch.randint(vocabulary, (4, _SAMPLE_LENGTH), generator=generator).tolist()

    def batch(*samples: list[int]) -> dict[str, Any]:
        packed = collate([{"input_ids": tokens, "labels": tokens} for tokens in samples])
        return {
            name: value.to(device) if isinstance(value, torch.Tensor) else value
            for name, value in packed.items()
            if name != "labels"
        }

    def outputs(*samples: list[int]) -> torch.Tensor:
        """Return outputs by sample, token and feature, without an offset common to features."""
        values = _per_token(model(**batch(*samples))).float()
        values = values.reshape(len(samples), -1, values.shape[-1])[:, :_SAMPLE_LENGTH]
        return values - values.mean(-1, keepdim=True)

    with _evaluating(model):
        packed = outputs(a, b, c)[1]

        def change(other: torch.Tensor) -> float:
            return float((other - packed).norm(dim=-1).max())

        scale = change(outputs(a, x, c)[1])
        earlier, later = change(outputs(x, b, c)[1]), change(outputs(a, b, x)[1])
        drift = change(outputs(b)[0])

    name = type(model).__name__
    if not 0 < scale < float("inf"):
        raise RuntimeError(f"cannot check {name}: its outputs are constant or not finite")
    # A causal model cannot see a later sample, so what that changes is rounding, as when the
    # experts of a mixture get other numbers of tokens.
    if earlier > _ROUNDING * scale + min(4 * later, _MOST_NOISE * scale):
        raise RuntimeError(
            f"{name} lets packed samples see each other: {_cause(model, batch(a, b))}"
        )
    if drift > _MOST_DRIFT * scale:
        raise RuntimeError(
            f"{name} gives a sample other outputs when it is packed: its positions do not restart"
            "\nhint: the model must take its positions from position_ids"
        )


def _cause(model: nn.Module, batch: Mapping[str, Any]) -> str:
    config = getattr(model, "config", None)
    mask = batch.get("attention_mask")
    if mask is not None and mask.ndim == 2:
        return "a 2-D attention_mask hides the samples' boundaries\nhint: leave it out of the batch"
    if batch.get("position_ids") is None:
        return "the batch has no position_ids\nhint: add them, restarting at 0 for each sample"
    if batch.get("use_cache", getattr(config, "use_cache", False)):
        return "with a cache, the samples' boundaries are ignored\nhint: pass use_cache=False"

    layers = {type(module).__name__ for module in model.modules()}
    if stateful := sorted(layer for layer in layers if layer.endswith(_STATEFUL_LAYERS)):
        return (
            f"layers that carry state along the sequence ({', '.join(stateful)}) ignore seq_idx\n"
            "hint: run on a GPU with the model's own kernels installed, or train it unpacked"
        )
    implementation = getattr(config, "_attn_implementation", None) or "own"
    return (
        f"its {implementation} attention ignores the boundaries in position_ids and cu_seq_lens_q\n"
        "hint: load it with attn_implementation='flash_attention_2', or train it unpacked"
    )


def _embedding(model: Any) -> nn.Embedding:
    declared = [model.get_input_embeddings()] if hasattr(model, "get_input_embeddings") else []
    for module in (*declared, *model.modules()):
        if isinstance(module, nn.Embedding):
            return module
    raise TypeError(f"cannot check {type(model).__name__}: it has no nn.Embedding for tokens")


def _per_token(output: Any) -> torch.Tensor:
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("last_hidden_state"))
    elif isinstance(output, tuple):
        output = output[0]
    if not isinstance(output, torch.Tensor) or output.ndim != 3:
        raise TypeError("cannot check a model that returns no logits or hidden states by token")
    return output


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.train(training)
            # FSDP2 keeps some weights gathered until the backward pass. An optimizer that was
            # made now would hold those copies, and train nothing.
            if isinstance(module, FSDPModule):
                module.reshard()
