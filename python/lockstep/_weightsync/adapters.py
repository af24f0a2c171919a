"""Reads a PEFT model as if its adapters were merged, without changing the model.

Each adapter becomes the ``factors`` of the views of its weight. The merged values are computed
later, for one message at a time.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.nn import Module

from lockstep._upstream import deepspeed, peft
from lockstep._weightsync.layout import CASTABLE
from lockstep._weightsync.views import LocalWeight, WeightView, unexpanded

_HINT = "hint: pass a function as send= that merges the adapter and returns clones of the weights"

Factors = tuple[torch.Tensor, torch.Tensor]


class _Change(NamedTuple):
    """What one adapter does to one weight. ``peft.Lora`` describes the fields after the name."""

    name: str
    factors: Factors
    norms: torch.Tensor | None = None
    output_dim: int = 0

    def equals(self, other: "_Change") -> bool:
        is_plain = self.norms is None and other.norms is None
        return is_plain and all(map(torch.equal, self.factors, other.factors))


def refuse_unmerged(parents: Iterable[Module]) -> None:
    """Raise if a state dict has base weights to which one of these modules adds an adapter."""
    if any(peft.is_adapter_layer(layer) and peft.applied_adapters(layer) for layer in parents):
        raise ValueError(
            "send= has the base weights of a PEFT model, without its adapter, as happens if a "
            "function merges and unmerges it\nhint: pass the PEFT model itself as send="
        )


def merged(
    modules: Mapping[str, Module], weights: Mapping[str, LocalWeight]
) -> dict[str, LocalWeight]:
    """Return a model's weights under the base model's names, with the adapters as their factors.

    Sharded adapters are gathered, so the ranks that share a model must call this together.

    Args:
        modules: All modules of the model, by their paths.
        weights: The model's weights, by their names in the PEFT model.
    """
    if not peft.is_imported():
        return dict(weights)
    prefix = peft.base_model_prefix(modules[""])
    replacements: dict[str, str] = {}
    changes: list[_Change] = []
    for path, module in modules.items():
        try:
            if peft.has_adapters(module):
                replacements[path] = peft.child_after_merging(module)
            if peft.is_adapter_layer(module):
                changes += _changes_of_layer(path, module, weights)
        except peft.CannotMergeError as error:
            raise ValueError(f"{path}: {error}\n{_HINT}") from None
    weights = _with_changes(weights, changes)
    names = {name: _name_after_merging(name, replacements) for name in weights}
    return {new.removeprefix(prefix): weights[name] for name, new in names.items() if new}


def _name_after_merging(name: str, replacements: Mapping[str, str]) -> str | None:
    """Return a weight's name in the merged model, or None if the merged model lacks the weight.

    ``replacements`` gives, for the path of each wrapper, the child that takes the wrapper's place.
    """
    for path in reversed([name[: dot.start()] for dot in re.finditer(r"\.", name)]):
        if path in replacements:
            if not name.startswith(child := f"{path}.{replacements[path]}."):
                return None
            name = f"{path}.{name.removeprefix(child)}"
    return name


def _changes_of_layer(
    path: str, layer: Module, weights: Mapping[str, LocalWeight]
) -> Iterator[_Change]:
    """Yield what a layer's adapters do to its weight and its bias."""
    weight, bias = (f"{path}.{name}" for name in peft.adapted_parameters(layer))
    if weight not in weights:  # The user ignores it.
        return
    for adapter in peft.applied_adapters(layer):
        lora = peft.read_lora(layer, adapter, _whole)
        yield _Change(weight, (lora.rows, lora.columns), lora.norms, lora.output_dim)
        if lora.bias is not None:
            if bias not in weights:
                raise ValueError(f"{path}: its adapter has a bias, but the layer has none")
            yield _Change(bias, (lora.bias[:, None], lora.bias.new_ones(1, 1)))


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return all of a parameter that may be sharded, in at least float32."""
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    elif deepspeed.is_partitioned(tensor):
        tensor = deepspeed.gathered(tensor)
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _with_changes(
    weights: Mapping[str, LocalWeight], changes: Iterable[_Change]
) -> dict[str, LocalWeight]:
    """Apply the changes. Tied weights stay tied if their adapters change them equally."""
    changes_by_name: dict[str, list[_Change]] = defaultdict(list)
    for change in changes:
        changes_by_name[change.name].append(change)
    changed, first_names = dict(weights), dict[Hashable, str]()
    for name, own in changes_by_name.items():
        weight = weights[name]
        tied_to = first_names.setdefault(weight.identity, name) if weight.views else name
        theirs = changes_by_name[tied_to]
        if tied_to != name and len(own) == len(theirs) and all(map(_Change.equals, own, theirs)):
            changed[name] = changed[tied_to]
            continue
        for change in own:
            weight = _with_factors(name, weight, change.factors)
            if change.norms is not None:
                weight = _with_norms(name, weight, change.norms, change.output_dim)
        changed[name] = weight
    return changed


def _with_factors(name: str, weight: LocalWeight, factors: Factors) -> LocalWeight:
    if weight.dtype not in CASTABLE:
        raise ValueError(f"{name}: an adapter cannot be merged into {weight.dtype}\n{_HINT}")

    def add_factors(view: WeightView) -> WeightView:
        index = tuple(slice(low, low + n) for low, n in zip(*view.box, strict=True))
        new = [factor.expand(*weight.shape, -1)[index] for factor in factors]
        if view.factors:  # Two adapters equal one adapter whose rank is the sum of theirs.
            pairs = zip(view.factors, new, strict=True)
            joined = [torch.cat([unexpanded(a), unexpanded(b)], -1) for a, b in pairs]
            new = [factor.expand(*view.tensor.shape, -1) for factor in joined]
        return view._replace(factors=tuple(new))

    return weight._replace(views=[*map(add_factors, weight.views)])


def _with_norms(
    name: str, weight: LocalWeight, norms: torch.Tensor, output_dim: int
) -> LocalWeight:
    """Scale the weights of each output of a matrix to the given norm, as DoRA does."""
    input_dim = 1 - output_dim

    def add_scale(view: WeightView) -> WeightView:
        if view.tensor.size(input_dim) < weight.shape[input_dim]:
            raise ValueError(f"{name}: DoRA needs the norms of rows that ranks share\n{_HINT}")
        current = torch.cat([block.norm(dim=input_dim) for block in view.blocks(output_dim)])
        scale = norms.narrow(0, view.start[output_dim], len(current)).to(current.device) / current
        expanded = scale.unsqueeze(input_dim).expand_as(view.tensor).unsqueeze(-1)
        return view._replace(factors=(*view.factors, expanded))

    return weight._replace(views=[*map(add_scale, weight.views)])
