"""Reads a PEFT model as the model that merging its adapters would give, without merging them."""

import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.nn import Module

from lockstep._weightsync import zero
from lockstep._weightsync.layout import CASTABLE
from lockstep._weightsync.pieces import Piece, Weight, unexpanded

NAMES = re.compile(r"\b(base_layer|base_model|lora_\w+)\.")
"""Finds PEFT's own names. A receiver that has any takes the adapters as they are."""

_HINT = "hint: pass a function as send= that merges the adapter and returns clones of the weights"

Factors = tuple[torch.Tensor, torch.Tensor]


class _Change(NamedTuple):
    """What one adapter does to one weight."""

    name: str
    factors: Factors
    norms: torch.Tensor | None = None  # that DoRA gives to each output's weights
    output_dim: int = 0

    def equals(self, other: "_Change") -> bool:
        plain = self.norms is None and other.norms is None
        return plain and all(map(torch.equal, self.factors, other.factors))


def is_adapter(module: Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTunerLayer)


def refuse_unmerged(layers: Iterable[Module]) -> None:
    """Raise if weights that were read from a dict are those beneath an adapter."""
    if any(is_adapter(layer) and pending(layer) for layer in layers):
        raise ValueError(
            "send= has the base weights of a PEFT model, without its adapter, as happens if a "
            "function merges and unmerges it\nhint: pass the PEFT model itself as send="
        )


def merged(modules: Mapping[str, Module], weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Return a model's weights under the base model's names, with the adapters as their factors.

    Sharded adapters are gathered, so the ranks that share a model call this together.
    """
    if "peft" not in sys.modules:
        return dict(weights)
    from peft import PeftModel
    from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper

    root, prefix = modules[""], ""
    if isinstance(root, PeftModel):
        if root.active_peft_config.is_prompt_learning:
            raise ValueError("a learned prompt is no change to weights, so it cannot be merged")
        prefix = "base_model.model."
    kept: dict[str, str] = {}  # for each wrapper's path, that of the module which stands for it
    changes: list[_Change] = []
    for path, module in modules.items():
        if isinstance(module, ModulesToSaveWrapper):
            saved = [] if module.disable_adapters else module.active_adapters
            kept[path] = f"modules_to_save.{saved[0]}" if saved else "original_module"
        elif is_adapter(module):
            kept[path] = "base_layer"
            changes += _changes(path, module, weights)
        elif isinstance(module, AuxiliaryTrainingWrapper):
            raise ValueError(f"{path}: a {type(module).__name__} cannot be merged here\n{_HINT}")
    weights = _changed(weights, changes)
    names = {name: _unwrapped(name, kept) for name in weights}
    return {new.removeprefix(prefix): weights[name] for name, new in names.items() if new}


def _unwrapped(name: str, kept: Mapping[str, str]) -> str | None:
    """Return a weight's name without its wrappers, or None if the merged model lacks it."""
    for path in [name[: dot.start()] for dot in re.finditer(r"\.", name)][::-1]:
        if path in kept:
            if not name.startswith(inner := f"{path}.{kept[path]}."):
                return None
            name = f"{path}.{name.removeprefix(inner)}"
    return name


def pending(layer: Any) -> list[str]:
    """Return the adapters that a layer adds to its weights when it computes."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer._all_available_adapter_names()]


def _changes(path: str, layer: Any, weights: Mapping[str, Weight]) -> Iterator[_Change]:
    """Gather what a layer's adapters do to its weight and bias."""
    from peft.tuners import lora
    from peft.tuners.lora.variants import DoraLinearVariant

    base, inner = f"{path}.base_layer", layer.base_layer
    while is_adapter(inner):  # one for each adapted parameter of a module
        base, inner = f"{base}.base_layer", inner.base_layer
    name, bias = f"{base}.{getattr(layer, 'parameter_name', 'weight')}", f"{base}.bias"

    active = pending(layer) if name in weights else []
    for adapter in active:
        known = isinstance(layer, lora.Linear | lora.Embedding | lora.ParamWrapper)
        variant = layer.lora_variant.get(adapter) if known else layer
        dora = type(variant) is DoraLinearVariant
        if dora and len(active) > 1:
            raise ValueError(f"{path}: DoRA cannot be merged here with a second adapter\n{_HINT}")
        if variant is not None and not dora:
            kind = f"{type(variant).__module__}.{type(variant).__name__}"
            raise ValueError(
                f"{path}: {kind} cannot be merged here; only plain LoRA can, and DoRA on a linear "
                f"layer\n{_HINT}"
            )
        change = _Change(name, _factors(layer, adapter))
        if dora:
            norms = _whole(layer.lora_magnitude_vector[adapter].weight)
            change = change._replace(norms=norms, output_dim=int(layer.fan_in_fan_out))
        yield change
        if layer.lora_bias[adapter]:
            if bias not in weights:
                raise ValueError(f"{path}: its adapter has a bias, but the layer has none")
            shift = _whole(layer.lora_B[adapter].bias)[:, None] * layer.scaling[adapter]
            yield _Change(bias, (shift, shift.new_ones(1, 1)))


def _changed(weights: Mapping[str, Weight], changes: Iterable[_Change]) -> dict[str, Weight]:
    """Apply the changes. Tied weights stay tied if their adapters change them alike."""
    by_name: dict[str, list[_Change]] = defaultdict(list)
    for change in changes:
        by_name[change.name].append(change)
    changed, by_memory = dict(weights), dict[Hashable, str]()
    for name, own in by_name.items():
        weight = weights[name]
        twin = by_memory.setdefault(weight.identity, name) if weight.pieces else name
        theirs = by_name[twin]
        if twin != name and len(own) == len(theirs) and all(map(_Change.equals, own, theirs)):
            changed[name] = changed[twin]
            continue
        for change in own:
            weight = _adapted(name, weight, change.factors)
            if change.norms is not None:
                weight = _normed(name, weight, change.norms, change.output_dim)
        changed[name] = weight
    return changed


def _factors(layer: Any, adapter: str) -> Factors:
    """Return two tensors that broadcast to the shape of the layer's weight, and a rank."""
    if adapter in layer.lora_embedding_A:
        a, b, transposed = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter], True
    else:
        a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        transposed = layer.fan_in_fan_out
    inputs, outputs = _whole(a).T, _whole(b)
    if (experts := getattr(layer, "num_experts", 1)) > 1:
        inputs = inputs.unflatten(1, (experts, -1)).transpose(0, 1)
        outputs = outputs.unflatten(1, (-1, experts)).permute(2, 0, 1)
        transposed = not layer._did_swap_in_out_features
    rows, columns = (inputs, outputs) if transposed else (outputs, inputs)
    # An embedding's A is a tied head's B. Scaling the columns keeps the factors of the two equal.
    return rows.unsqueeze(-2), columns.unsqueeze(-3) * layer.scaling[adapter]


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    elif zero.is_partitioned(tensor):
        tensor = zero.gathered(tensor)
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _adapted(name: str, weight: Weight, factors: Factors) -> Weight:
    if weight.dtype not in CASTABLE:
        raise ValueError(f"{name}: an adapter cannot be merged into {weight.dtype}\n{_HINT}")

    def adapt(piece: Piece) -> Piece:
        index = tuple(slice(low, low + n) for low, n in zip(*piece.box, strict=True))
        new = [factor.expand(*weight.shape, -1)[index] for factor in factors]
        if piece.factors:  # two adapters are one of twice the rank
            pairs = zip(piece.factors, new, strict=True)
            joined = [torch.cat([unexpanded(a), unexpanded(b)], -1) for a, b in pairs]
            new = [factor.expand(*piece.tensor.shape, -1) for factor in joined]
        return piece._replace(factors=tuple(new))

    return weight._replace(pieces=[*map(adapt, weight.pieces)])


def _normed(name: str, weight: Weight, norms: torch.Tensor, outputs: int) -> Weight:
    """Scale each output's weights, which are along the other dimension, to have these norms."""
    inputs = 1 - outputs

    def scale(piece: Piece) -> Piece:
        if piece.tensor.size(inputs) < weight.shape[inputs]:
            raise ValueError(f"{name}: DoRA needs the norms of rows that ranks share\n{_HINT}")
        own = torch.cat([block.norm(dim=inputs) for block in piece.blocks(outputs)])
        gain = norms.narrow(0, piece.start[outputs], len(own)).to(own.device) / own
        expanded = gain.unsqueeze(inputs).expand_as(piece.tensor).unsqueeze(-1)
        return piece._replace(factors=(*piece.factors, expanded))

    return weight._replace(pieces=[*map(scale, weight.pieces)])
