"""Compares what PEFT keeps outside a model's weights, for receivers that have adapters too.

Such a receiver gets the adapters unmerged. Equal weights then give equal outputs only if both sides
apply the same adapters with the same scaling, and neither side has merged an adapter.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch.nn import Module

from lockstep._upstream import peft

AdapterSettings = dict[str, list[tuple[str, str]]]
"""For each layer's path, the name of each active adapter and a description of how it is applied."""


class AdapterLayer(NamedTuple):
    """A module with adapters.

    Attributes:
        names_in_dict: The name that a state dict gives an adapter, by the adapter's name in the
            model. It has only the names that differ.
    """

    module: Module
    names_in_dict: Mapping[str, str] = {}


def read(
    argument: str, layers: Mapping[str, AdapterLayer], names: Iterable[str]
) -> AdapterSettings:
    """Return the settings of the layers whose adapters are among the named weights.

    Raises:
        RuntimeError: If a layer with any such weight has merged an adapter.
    """
    synced_children: dict[str, set[str]] = {}
    for name in names if layers else ():
        parts = name.split(".")
        for end in range(len(parts)):
            if (path := ".".join(parts[:end])) in layers:
                synced_children.setdefault(path, set()).add(parts[end])

    settings = {}
    for path, children in synced_children.items():
        module, names_in_dict = layers[path]
        if peft.is_merged(module):
            raise RuntimeError(
                f"{path} in {argument}= has its adapter merged into its base weights, but adapters "
                "are synced unmerged to a receiver that has its own\n"
                "hint: call unmerge_adapter() on that model before run(), and merge afterwards"
            )
        if children - {peft.BASE_LAYER, peft.ORIGINAL_MODULE}:
            adapters = peft.describe_adapters(module).items()
            settings[path] = sorted((names_in_dict.get(name, name), how) for name, how in adapters)
    return settings


def compare(reports: list[Any]) -> list[None]:
    """Raise if a layer's settings differ anywhere. Each rank reports its sent and received ones."""
    first_seen: dict[str, tuple[str, Any]] = {}
    for side, argument in enumerate(["send", "receive"]):
        for rank, report in enumerate(reports):
            for path, adapters in report[side].items():
                seen = f"{argument}= on rank {rank}", adapters
                if first_seen.setdefault(path, seen)[1] != adapters:
                    raise RuntimeError(_describe_difference(path, first_seen[path], seen))
    return [None] * len(reports)


def _describe_difference(path: str, *sides: tuple[str, Any]) -> str:
    def describe(where: str, adapters: Any) -> str:
        listed = " and ".join(f"adapter {name!r} {how}".rstrip() for name, how in adapters)
        return f"{listed or 'no adapter'} in {where}"

    one, other = ([name for name, _ in adapters] for _, adapters in sides)
    hint = (
        "give both models the same LoraConfig: lora_alpha, alpha_pattern and use_rslora set the "
        "scaling"
        if one == other
        else "call set_adapter() with the same adapters on both models, and run() outside "
        "disable_adapter()"
    )
    return f"{path} applies {describe(*sides[0])}, but {describe(*sides[1])}\nhint: {hint}"
