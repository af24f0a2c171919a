"""The hooks that pack a call before the backbone runs, and unpack its outputs afterwards."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lockstep._model.attention.masks import LayoutMask
from lockstep._model.check.conditions import is_checking
from lockstep._model.compiling import not_compiled
from lockstep._model.compiling.wrappers import in_one_form
from lockstep._model.info import ModelInfo
from lockstep._model.mixers.hooks import begin_call
from lockstep._pack_model.arguments import CACHE_NAMES, BackboneCall, has_cache
from lockstep._pack_model.backbone import Backbone
from lockstep._pack_model.cache import DeferredCache
from lockstep._pack_model.fused_head import PredictingTokens
from lockstep._pack_model.head import (
    asks_for_cache,
    fused_head_tokens,
    generates,
    install_head_hooks,
    install_loss_hooks,
)
from lockstep._pack_model.packed import PackedCall
from lockstep._pack_model.planner import CallPlanner
from lockstep._upstream.torch.compiler import is_inside_compiled_call
from lockstep._upstream.transformers_loading import is_transformers_model

# The attribute in which a backbone holds its hooks.
_ATTRIBUTE = "_lockstep_calls"


class PackingHooks:
    """All the hooks that pack the calls of one model, and of each transformers model inside it.

    Attributes:
        obstacle: Why one of those models can never be packed, in words that follow "it", or None.
    """

    def __init__(self, model: ModelInfo) -> None:
        cores = [ModelInfo(core) for core in _outermost_models(model.module)]
        obstacles = [_obstacle(core) for core in cores]
        packable = [core for core, obstacle in zip(cores, obstacles, strict=True) if not obstacle]
        self.obstacle = next(filter(None, obstacles), None)
        self._backbones = [BackboneHooks(core) for core in packable]
        self._with_heads = [core.core for core in packable if core.core is not core.backbone]
        if hasattr(model.module, "get_base_model") and not self.obstacle:
            # PEFT calls the forward method of the model inside it, which skips that model's hooks.
            self._with_heads.append(model.module)
        self._unpacked = model.module if self.obstacle else None

    def install(self, group: "dist.ProcessGroup | None" = None, fallback: bool = True) -> ExitStack:
        """Add the hooks that the model lacks. Leaving the returned context removes them again."""
        added = ExitStack()
        for backbone in self._backbones:
            backbone.install(group, fallback, added)
        for model in self._with_heads:
            install_head_hooks(model, added)
        if self._unpacked is not None:
            install_loss_hooks(self._unpacked, added)
        return added


def _obstacle(core: ModelInfo) -> str | None:
    if core.encoder_decoder or not (core.has_causal_attention or core.causal):
        return "is no decoder"
    if not _names_its_embedding(core):
        return "has no get_input_embeddings, which the check needs"
    return None


def _names_its_embedding(model: ModelInfo) -> bool:
    try:
        return isinstance(model.backbone.get_input_embeddings(), nn.Module)
    except NotImplementedError:
        return False


def _outermost_models(module: nn.Module) -> list[nn.Module]:
    if is_transformers_model(module):
        return [module]
    return [core for child in module.children() for core in _outermost_models(child)]


class BackboneHooks:
    """The hooks on a model's backbone. They are methods, so a copy of the model has its own.

    Attributes:
        group: The ranks that exchange samples, or None if this rank computes its own.
    """

    def __init__(self, model: ModelInfo) -> None:
        self.group: dist.ProcessGroup | None = None
        self._backbone = Backbone(model)
        self._planner = CallPlanner(self._backbone)
        # The values of torch.is_grad_enabled() under which a caller has used a deferred cache.
        # Later calls in those modes run unpacked, so that they are not computed twice.
        self._modes_that_use_cache: set[bool] = set()

    def install(self, group: "dist.ProcessGroup | None", fallback: bool, added: ExitStack) -> None:
        """Put these hooks on the backbone unless it has such hooks, and note them in ``added``."""
        module = self._backbone.module
        if _ATTRIBUTE not in vars(module):
            vars(module)[_ATTRIBUTE] = self
            added.callback(vars(module).pop, _ATTRIBUTE)
            added.push(module.register_forward_pre_hook(self._before, with_kwargs=True))
            added.push(module.register_forward_hook(self._after, with_kwargs=True, prepend=True))
        installed: BackboneHooks = vars(module)[_ATTRIBUTE]
        if group and group.size() > 1:
            installed.group = group
        # A trainer that packs the model again must not undo the user's fallback=False.
        installed._planner.fallback &= fallback

    def __getstate__(self) -> dict[str, Any]:
        """Leave the group out of a copy, because the other ranks may not call their own copies."""
        return vars(self) | {"group": None}

    # torch.compile traces these two hooks, so they add no graph break to a call that has a cache.

    def _before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if has_cache(kwargs):
            return None
        packed = self._pack(args, kwargs)
        return ((), in_one_form(packed[1])) if packed and is_inside_compiled_call() else packed

    def _after(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        mask = kwargs.get("attention_mask")
        if isinstance(mask, LayoutMask):
            return _unpack(mask, output)
        tokens = fused_head_tokens(kwargs.get("input_ids"))
        return tokens.pick_states(output) if tokens else None

    @not_compiled
    def _pack(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the arguments of the packed call, or None to leave the call as it is."""
        call = self._backbone.read(args, kwargs)
        if is_checking() or not self._may_pack(call):
            return None
        if "input_ids" in call.given:
            call = replace(call, embedding=self._backbone.noisy_embedding())
        returns_cache = self._backbone.returns_cache(call)
        uses_cache = returns_cache and torch.is_grad_enabled() in self._modes_that_use_cache
        if (packed := self._planner.plan(call, self.group, uses_cache)) is None:
            return None
        unpack: Callable[[Any], Any] = packed.unpack
        if returns_cache:
            unpack = partial(_unpack_with_cache, packed, self._deferred_cache(call))
        elif tokens := fused_head_tokens(call.tokens):
            unpack = partial(_unpack_for_fused_head, packed, tokens)
        return (), begin_call(self._backbone.module, self._backbone.arguments_of(packed, unpack))

    def _may_pack(self, call: BackboneCall) -> bool:
        """Rule out the calls that generate text or ask for a cache, and the loader's batches."""
        given = call.given
        if isinstance(given.get("attention_mask"), LayoutMask) or not call.is_readable:
            return False
        if has_cache(given) or generates(call):
            return False
        if asks_for_cache(call) and self._backbone.returns_cache(call):
            if torch.is_grad_enabled():
                self._planner.explain("it uses a cache")
            return False
        return True

    def _deferred_cache(self, call: BackboneCall) -> DeferredCache:
        """Return a cache that repeats a call unpacked, in that call's modes, on first use."""
        given = {n: v.clone() if isinstance(v, Tensor) else v for n, v in call.given.items()}
        device, grad_enabled = call.tokens.device.type, torch.is_grad_enabled()
        casts, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)

        def compute() -> Any:
            self._modes_that_use_cache.add(grad_enabled)
            with torch.set_grad_enabled(grad_enabled), torch.autocast(device, dtype, casts):
                output = self._backbone.module(**given | {"use_cache": True, "return_dict": True})
            return output[1]

        return DeferredCache(compute)


@not_compiled
def _unpack(mask: LayoutMask, output: Any) -> Any:
    return mask.row.unpack(output) if mask.row.unpack else None


def _unpack_for_fused_head(packed: PackedCall, tokens: PredictingTokens, output: Any) -> Any:
    return tokens.pick_states(packed.unpack(output))


def _unpack_with_cache(packed: PackedCall, cache: DeferredCache, output: Any) -> Any:
    """Unpack an output, and put a cache after its hidden states, as the unpacked call does."""
    output = packed.unpack(output)
    if isinstance(output, tuple):
        return output[0], cache, *output[1:]
    caches = {field.name: cache for field in fields(output) if field.name in CACHE_NAMES}
    return type(output)(**output, **caches)
