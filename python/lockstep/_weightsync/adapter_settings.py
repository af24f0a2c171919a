"""Compares what PEFT keeps outside a model's weights, for receivers that take adapters unmerged.

Equal weights give equal outputs only if both sides apply the same adapters with the same scaling,
and neither side has merged an adapter into its base weights.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch.nn import Module

from lockstep._weightsync.adapters import is_adapter, pending

Settings = dict[str, list[tuple[str, str]]]
"""For each layer's path, the name of each active adapter and a description of how it is applied."""


class Layer(NamedTuple):
    """A layer with adapters.

    Attributes:
        renamed: The adapters' names in a state dict, which may differ from those in the model.
    """

    module: Any
    renamed: Mapping[str, str] = {}


def has_settings(module: Module) -> bool:
    utils = sys.modules.get("peft.utils")
    return utils is not None and (
        is_adapter(module) or isinstance(module, utils.AuxiliaryTrainingWrapper)
    )


def read(argument: str, layers: Mapping[str, Layer], names: Iterable[str]) -> Settings:
    """Return the settings of the layers that have weights among the names, or raise if merged."""
    synced: dict[str, set[str]] = {}  # the children of each layer that hold such weights
    for name in names if layers else ():
        parts = name.split(".")
        for end in range(len(parts)):
            if (path := ".".join(parts[:end])) in layers:
                synced.setdefault(path, set()).add(parts[end])

    settings = {}
    for path, children in synced.items():
        module, renamed = layers[path]
        if is_adapter(module) and module.merged:
            raise RuntimeError(
                f"{path} in {argument}= has its adapter merged into its base weights, but adapters "
                "are synced unmerged to a receiver that has its own\n"
                "hint: call unmerge_adapter() on that model before run(), and merge afterwards"
            )
        if children - {"base_layer", "original_module"}:
            settings[path] = sorted((renamed.get(n, n), how) for n, how in _active(module).items())
    return settings


def _active(module: Any) -> dict[str, str]:
    if not is_adapter(module):
        return dict.fromkeys([] if module.disable_adapters else module.active_adapters, "")
    active = {}
    for name in pending(module):
        scaling = getattr(module, "scaling", None)
        scaling = scaling.get(name, 1) if isinstance(scaling, Mapping) else 1
        variant = getattr(module, "lora_variant", {}).get(name)
        kind = "" if variant is None else f" as a {type(variant).__name__}"
        active[name] = f"with scaling {float(scaling):.9g}{kind}"
    return active


def compare(reports: list[Any]) -> list[None]:
    """Take each rank's sent and received settings, and raise if a layer's settings differ."""
    first: dict[str, tuple[str, Any]] = {}
    for side, argument in enumerate(["send", "receive"]):
        for rank, report in enumerate(reports):
            for path, active in report[side].items():
                own = f"{argument}= on rank {rank}", active
                if first.setdefault(path, own)[1] != active:
                    raise RuntimeError(_difference(path, first[path], own))
    return [None] * len(reports)


def _difference(path: str, *sides: tuple[str, Any]) -> str:
    def applied(where: str, active: Any) -> str:
        listed = " and ".join(f"adapter {name!r} {how}".rstrip() for name, how in active)
        return f"{listed or 'no adapter'} in {where}"

    one, other = ([name for name, _ in active] for _, active in sides)
    hint = (
        "give both models the same LoraConfig: lora_alpha, alpha_pattern and use_rslora set the "
        "scaling"
        if one == other
        else "call set_adapter() with the same adapters on both models, and run() outside "
        "disable_adapter()"
    )
    return f"{path} applies {applied(*sides[0])}, but {applied(*sides[1])}\nhint: {hint}"
