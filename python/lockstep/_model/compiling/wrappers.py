"""Keeps the code that surrounds a backbone from being compiled, in a call with Lockstep's batch.

Lockstep's hooks break the graph before the backbone and at the head. The compiler then compiles
each function around those breaks by itself, and again for each set of arguments. These functions do
little with tensors, but they soon reach the compiler's limit on recompiling, because all of a
model's forward methods share the code of their decorators. From then on, the compiler would compile
nothing that those functions call, not even the layers.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from lockstep._model.compiling import not_compiled
from lockstep._model.info import ModelInfo
from lockstep._model.loss import SharedTokenLoss
from lockstep._upstream.torch.compiler import (
    allow_any_size,
    allow_subclasses_as_inputs,
    is_inside_compiled_call,
    start_no_graph_in,
)
from lockstep._upstream.torch.modules import children_table, forward_hooks, forward_pre_hooks


def compile_only_backbone(model: nn.Module) -> None:
    """From a hook before a model, have any compiler start its graph at the model's backbone."""
    if is_inside_compiled_call():
        _pass_over_wrappers(model)


@not_compiled
def _pass_over_wrappers(model: nn.Module) -> None:
    if (info := ModelInfo(model)).core is None:
        return
    allow_subclasses_as_inputs()  # A model may compute with its LayoutMask.
    *wrappers, backbone = _path(model, info.backbone)
    functions = [function for module in wrappers for function in _decorated(module.forward)]
    head = info.core.get_output_embeddings() if info.core.can_generate() else None
    for module in (*wrappers, backbone, *([head] if isinstance(head, nn.Module) else [])):
        hooks = *forward_pre_hooks(module), *forward_hooks(module)
        functions += [h for h in hooks if getattr(h, "__module__", "").startswith("lockstep.")]
    for function in (*functions, SharedTokenLoss.__call__):
        start_no_graph_in(function)


@not_compiled
def in_one_form(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a backbone's packed call, in a form that one graph always accepts."""
    mask = kwargs["attention_mask"].without_counts()
    kwargs = {name: kwargs[name] for name in sorted(kwargs)} | {"attention_mask": mask}
    for name, value in kwargs.items():
        if type(value) is Tensor and not value.requires_grad:
            kwargs[name] = value.detach()  # The compiler tells a view from any other tensor.
        if isinstance(value, Tensor) and value.ndim > 1:
            dim = 1 if value.shape[:2] == mask.shape else value.ndim - 1
            if value.shape[dim] == mask.shape[1]:
                allow_any_size(kwargs[name], dim)
    return kwargs


def _path(module: nn.Module, inner: nn.Module) -> list[nn.Module]:
    """Return the modules from one module down to another, or none if that one is not inside."""
    if module is inner:
        return [inner]
    paths = (_path(child, inner) for child in children_table(module).values() if child is not None)
    return next(([module, *path] for path in paths if path), [])


def _decorated(function: Any) -> Iterator[Any]:
    """Yield a function, and each function that it decorates."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)
