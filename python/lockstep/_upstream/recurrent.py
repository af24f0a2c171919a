"""Patches of the convolutions and scans that recurrent layers call.

Tested with transformers 4.57, 5.16 and 5.27, and torch 2.6 to 2.16.

A recurrent layer has no registry of implementations as attention has. The layer calls functions of
its source file, functions that it holds as attributes, or a ``Conv1d``. Those functions are found
here by their parameters, which transformers keeps equal to those of flash-linear-attention,
mamba_ssm and causal_conv1d, and are replaced only while some thread needs that. A kernel from the
Hub replaces the ``forward`` of an object that stands for the function, so it stays in use.
"""

import contextlib
import enum
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from lockstep._upstream import require

Function = Callable[..., Any]

# The method in which a Conv1d, or a subclass that pads its input first, calls ``F.conv1d``.
_CONV_METHOD = "_conv_forward"


class Operation(enum.Enum):
    """What a function computes."""

    CONV_MODULE = enum.auto()
    CAUSAL_CONV = enum.auto()
    DELTA_RULE = enum.auto()
    MAMBA2_SCAN = enum.auto()
    MAMBA_SCAN = enum.auto()
    # A whole layer in one kernel. transformers' own function returns None if the kernel is not
    # installed, so a layer that calls such a function can do without the kernel.
    OPTIONAL_FUSED_LAYER = enum.auto()
    FUSED_LAYER = enum.auto()


@dataclass(frozen=True)
class Site:
    """A place where a layer looks up a function that mixes tokens.

    Attributes:
        owner: The Python module or the ``nn.Module`` that has the function as an attribute.
        name: The attribute's name.
        operation: What the function computes.
        parameters: The names of the function's parameters.
    """

    owner: Any
    name: str
    operation: Operation
    parameters: tuple[str, ...]


@dataclass
class _Patch:
    """What a site's owner held before the patch, and how many blocks need the patch."""

    before: Function | None
    users: int = 0


_patches: dict[tuple[int, str], _Patch] = {}
_patching = threading.Lock()


@contextlib.contextmanager
def diverted(layer: nn.Module, replace: Callable[[Site, Function], Function]) -> Iterator[None]:
    """Replace the convolutions and scans that a layer can call, inside a block.

    Other layers and threads find the replacements too, so a replacement must pass their calls on.

    Args:
        replace: Returns the replacement, given a site and the function that was there.
    """
    with contextlib.ExitStack() as stack:
        with _patching:
            for site in _sites(layer):
                _patch(site, replace)
                stack.callback(_restore, site)
        yield


def implementation(function: Function) -> object:
    """Return the code that a function runs, which changes when a kernel from the Hub is set."""
    return function.forward if isinstance(function, nn.Module) else function


def _patch(site: Site, replace: Callable[[Site, Function], Function]) -> None:
    key, attributes = (id(site.owner), site.name), vars(site.owner)
    if key not in _patches:
        replacement = replace(site, getattr(site.owner, site.name))
        _patches[key] = _Patch(attributes.get(site.name))
        attributes[site.name] = replacement
    _patches[key].users += 1


def _restore(site: Site) -> None:
    key, attributes = (id(site.owner), site.name), vars(site.owner)
    with _patching:
        _patches[key].users -= 1
        if not _patches[key].users:
            before = _patches.pop(key).before
            if before is None:
                del attributes[site.name]
            else:
                attributes[site.name] = before


def _sites(layer: nn.Module) -> list[Site]:
    sites: list[Site] = []
    sources: set[str] = set()
    for module in layer.modules():
        sources.update(kind.__module__ for kind in type(module).__mro__ if "forward" in vars(kind))
        sites += _sites_of(module)
        if isinstance(module, nn.Conv1d):
            require(module, _CONV_METHOD)
            sites.append(
                Site(module, _CONV_METHOD, Operation.CONV_MODULE, ("input", "weight", "bias"))
            )
    return sites + [site for source in sources for site in _sites_in_source(source)]


@functools.cache
def _sites_in_source(name: str) -> list[Site]:
    is_torch = name.partition(".")[0] == "torch"
    return [] if is_torch or name not in sys.modules else _sites_of(sys.modules[name])


def _sites_of(owner: object) -> list[Site]:
    sites = []
    for name, value in list(vars(owner).items()):
        patch = _patches.get((id(owner), name))
        function: Any = patch.before if patch else value
        code = type(function).forward if isinstance(function, nn.Module) else function
        if inspect.isfunction(code):
            parameters = _parameters(code)
            is_own = function.__module__ == vars(owner).get("__name__")
            if operation := _operation(parameters, is_own):
                sites.append(Site(owner, name, operation, parameters))
    return sites


def _parameters(function: Function) -> tuple[str, ...]:
    return tuple(name for name in inspect.signature(function).parameters if name != "self")


def _operation(parameters: tuple[str, ...], is_own: bool) -> Operation | None:
    """Return what a function computes, given its parameters and whether its file defines it."""
    match parameters:
        case (_, "weight", "bias", "activation" | "seq_idx", *_):
            return Operation.CAUSAL_CONV
        case (_, _, _, "g", "beta", *rest) if "initial_state" in rest:
            return Operation.DELTA_RULE
        case (_, "dt", "A", "B", "C", "chunk_size", *_):
            return Operation.MAMBA2_SCAN
        case (_, "dt" | "delta", "A", "B", "C", "D", "z", "delta_bias", *_):
            return Operation.MAMBA_SCAN
        case ("zxbcdt" | "xz", "conv1d_weight", *_):
            return Operation.OPTIONAL_FUSED_LAYER if is_own else Operation.FUSED_LAYER
    return None
