"""The hooks that pack a call before the backbone, and unpack its outputs afterwards."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, quick to import

from lockstep._model.attention.masks import LayoutMask
from lockstep._model.check.conditions import is_checking
from lockstep._model.info import ModelInfo, is_pretrained
from lockstep._pack_model.arguments import CACHE_NAMES, Arguments, has_cache
from lockstep._pack_model.backbone import Backbone
from lockstep._pack_model.cache import DeferredCache
from lockstep._pack_model.fused_head import Labelled
from lockstep._pack_model.head import generates, hook_head, labelled_in
from lockstep._pack_model.packed import PackedCall
from lockstep._pack_model.planner import CallPlanner


def install(model: ModelInfo, group: "dist.ProcessGroup | None") -> str | None:
    """Put the hooks on each transformers model inside a model, or return why that is no use."""
    reasons = []
    for core in map(ModelInfo, _outermost(model.module)):
        if core.stateful_layers:
            reasons.append(f"carries state along the sequence, in {core.stateful_layers[0]}")
        elif core.encoder_decoder or not core.has_causal_attention:
            reasons.append("is no decoder whose attention goes through transformers' interface")
        elif not _names_its_embedding(core):
            reasons.append("has no get_input_embeddings, which the check needs")
        else:
            hooks = CallHooks.of(core)
            hooks.group = group if group and group.size() > 1 else hooks.group
    if hasattr(model.module, "get_base_model") and not reasons:
        # PEFT calls the model's forward method, and so passes over the model's hooks.
        hook_head(model.module)
    return next(iter(reasons), None)


def _names_its_embedding(model: ModelInfo) -> bool:
    try:
        return isinstance(model.backbone.get_input_embeddings(), nn.Module)
    except NotImplementedError:
        return False


def _outermost(module: nn.Module) -> list[nn.Module]:
    if is_pretrained(module):
        return [module]
    return [core for child in module.children() for core in _outermost(child)]


class CallHooks:
    """The hooks on a model. They are methods, so that a copy of the model has its own."""

    def __init__(self, model: ModelInfo) -> None:
        self.group: dist.ProcessGroup | None = None
        self._backbone = Backbone(model)
        self._planner = CallPlanner(self._backbone)
        self._modes_with_cache: set[bool] = set()  # with gradients or without

    @classmethod
    def of(cls, model: ModelInfo) -> "CallHooks":
        """Return the model's hooks, installing them if it has none."""
        backbone = model.backbone
        if "_lockstep_calls" not in vars(backbone):
            hooks = vars(backbone)["_lockstep_calls"] = cls(model)
            backbone.register_forward_pre_hook(hooks._before, with_kwargs=True)
            backbone.register_forward_hook(hooks._after, with_kwargs=True, prepend=True)
            if model.core is not backbone:
                hook_head(model.core)
        found: CallHooks = vars(backbone)["_lockstep_calls"]
        return found

    def __getstate__(self) -> dict[str, Any]:
        """A copy exchanges no samples, since the other ranks may not call their copies with it."""
        return vars(self) | {"group": None}

    # torch.compile traces these two, so that they cost a call with a cache no graph break.

    def _before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return None if has_cache(kwargs) else self._pack(args, kwargs)

    def _after(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        mask = kwargs.get("attention_mask")
        if isinstance(mask, LayoutMask):
            return _unpack(mask, output)
        labelled = labelled_in(kwargs.get("input_ids"))
        return labelled.pick(output) if labelled else None

    @_disable_dynamo
    def _pack(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the arguments of the packed call, or None to leave the call as it is."""
        call = Arguments.of(self._backbone.parameters, args, kwargs)
        if is_checking() or not self._is_ours(call):
            return None
        if "input_ids" in call.given:
            call = replace(call, embedding=self._backbone.noisy_embedding())
        returns_cache = self._backbone.returns_cache(call)
        uses_cache = returns_cache and torch.is_grad_enabled() in self._modes_with_cache
        if (packed := self._planner.plan(call, self.group, uses_cache)) is None:
            return None
        unpack: Callable[[Any], Any] = packed.unpack
        if returns_cache:
            unpack = partial(_with_cache, packed, self._deferred_cache(call))
        elif labelled := labelled_in(call.tokens):
            unpack = partial(_only_labelled, packed, labelled)
        return (), self._backbone.arguments_of(packed, unpack)

    def _is_ours(self, call: Arguments) -> bool:
        """Leave out the calls that generate text, and those that the loader has packed."""
        given = call.given
        if isinstance(given.get("attention_mask"), LayoutMask) or not call.is_well_formed:
            return False
        if has_cache(given) or generates(call):
            return False
        if "use_cache" in given and self._backbone.returns_cache(call):
            if torch.is_grad_enabled():
                self._planner.explain("it uses a cache")
            return False
        return True

    def _deferred_cache(self, call: Arguments) -> DeferredCache:
        given = {n: v.clone() if isinstance(v, Tensor) else v for n, v in call.given.items()}
        device, differentiates = call.tokens.device.type, torch.is_grad_enabled()
        casts = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device)

        def compute() -> Any:
            self._modes_with_cache.add(differentiates)  # so that no later call is made twice
            with torch.set_grad_enabled(differentiates), torch.autocast(device, dtype, casts):
                output = self._backbone.module(**given | {"use_cache": True, "return_dict": True})
            return output[1]

        return DeferredCache(compute)


@_disable_dynamo
def _unpack(mask: LayoutMask, output: Any) -> Any:
    return mask.row.unpack(output) if mask.row.unpack else None


def _only_labelled(packed: PackedCall, labelled: Labelled, output: Any) -> Any:
    return labelled.pick(packed.unpack(output))


def _with_cache(packed: PackedCall, cache: DeferredCache, output: Any) -> Any:
    """Unpack an output, and put a cache where the plain call has one: after the hidden states."""
    output = packed.unpack(output)
    if isinstance(output, tuple):
        return output[0], cache, *output[1:]
    caches = {field.name: cache for field in fields(output) if field.name in CACHE_NAMES}
    return type(output)(**output, **caches)
