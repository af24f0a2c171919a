"""Private names of ``nn.Module`` and of DDP. Tested with torch 2.6 and 2.16."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from lockstep._upstream import require


def member_tables(module: nn.Module) -> list[Mapping[str, Any]]:
    """Return the live dictionaries of a module's own parameters, buffers and children.

    The public iterators build a name for each entry, which is too slow to do at every operator.
    """
    return [module._parameters, module._buffers, module._modules]


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Return a module and all modules inside it, quickly enough to do so in every call of a model.

    ``modules`` builds a name for each, and takes several times as long.
    """
    found, seen = [root], {None, root}
    for module in found:
        for child in module._modules.values():
            if child not in seen:
                assert child is not None
                seen.add(child)
                found.append(child)
    return found


def parameters_of(modules: Iterable[nn.Module]) -> Iterator[nn.Parameter]:
    """Yield some modules' own parameters, without names. A tied parameter is yielded repeatedly."""
    return (p for module in modules for p in module._parameters.values() if p is not None)


def hook_tables(module: nn.Module) -> list[Mapping[int, Any]]:
    """Return the live dictionaries of a module's forward hooks, which have no public list."""
    return [module._forward_pre_hooks, module._forward_hooks]


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run before a module's forward method. torch has no way to list them."""
    return list(module._forward_pre_hooks.values())


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run after a module's forward method."""
    return list(module._forward_hooks.values())


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own table of buffers, so that a change to it changes the module.

    Unlike ``named_buffers``, the table includes the buffers that are None.
    """
    return module._buffers


def children_table(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Return the module's own table of children."""
    return module._modules


def exclude_from_ddp(names_in: Callable[[nn.Module], Iterable[str]]) -> None:
    """Make every DDP that is built from now on ignore some parameters of the module that it wraps.

    DDP reads the names to ignore from the outermost module, which may not exist yet: PEFT wraps a
    model after it is offloaded. The names are therefore added when DDP stores its module, which it
    does before it broadcasts any parameter.

    Args:
        names_in: Returns the names of the parameters to ignore, given the wrapped module.
    """

    def on_registration(parent: nn.Module, name: str, child: nn.Module) -> None:
        is_wrapping = isinstance(parent, DistributedDataParallel) and name == "module"
        if is_wrapping and (names := set(names_in(child))):
            require(parent, "parameters_to_ignore")
            ddp: Any = parent
            ddp.parameters_to_ignore.update(names)

    register_module_module_registration_hook(on_registration)
