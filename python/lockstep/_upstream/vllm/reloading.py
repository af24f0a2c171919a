"""Reloads the weights of a model in a vLLM worker. Tested with vLLM 0.36.

vLLM has two ways to reload. A *direct* reload writes into the model's tensors. A *layerwise* reload
builds each layer anew from the weights that arrive. vLLM's public interface takes whole weights, so
writing shards in place, and trying a load without data, need its internals.
"""

import contextlib
import dataclasses
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from vllm.config import VllmConfig
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import direct, layerwise, meta, utils
from vllm.platforms import current_platform

from lockstep._upstream import changed, require

logger = init_logger("vllm.lockstep")

_SLEEP_ALLOCATORS = {
    "vllm.device_allocator.cumem": "CuMemAllocator",
    "vllm.device_allocator.xpumem": "XpuMemAllocator",
}


def weights_are_asleep() -> bool:
    """Report whether sleep mode has unmapped the weights' memory, whatever the KV cache's state.

    Only the allocator knows. The route /is_sleeping also says yes for a server that is paused.
    """
    for name, kind in _SLEEP_ALLOCATORS.items():
        if name not in sys.modules:  # A worker imports only the allocator that it uses.
            if importlib.util.find_spec(name) is None:
                raise changed("vllm", f"vLLM has no {name}")
        elif allocator := getattr(sys.modules[name], kind).instance:
            allocations = allocator.pointer_to_data.values()
            if any(each.is_asleep and each.tag == "weights" for each in allocations):
                return True
    return False


def balances_experts(model: Module, config: Any) -> bool:
    """Report whether vLLM moves experts between ranks while it runs."""
    layers = (getattr(module, "moe_config", None) for module in model.modules())
    parallel = [layer.moe_parallel_config for layer in layers if isinstance(layer, FusedMoEConfig)]
    return any(each.enable_eplb for each in [config.parallel_config, *parallel])


def find_config(model: Module) -> Any:
    """Return the VllmConfig that most models keep on one of their modules, or None."""
    configs = (getattr(module, "vllm_config", None) for module in model.modules())
    return next((config for config in configs if isinstance(config, VllmConfig)), None)


def block_computing(model: Any, refuse: Callable[..., None]) -> None:
    """Make the model call ``refuse`` in place of computing logits.

    A CUDA graph can replay ``forward`` without calling it, but ``compute_logits`` is always called.
    """
    require(model, "compute_logits")
    model.compute_logits = refuse


def unblock_computing(model: Any) -> None:
    del model.compute_logits


def is_blocked_by(model: Module, refuse: Callable[..., None]) -> bool:
    return vars(model).get("compute_logits") is refuse


class Reload:
    """One reload of a model, which making this object starts."""

    def __init__(self, model: Any, config: Any) -> None:
        self._model, self._config = model, config
        try:
            reload.start_reload(model)
        except RuntimeError as error:
            if not direct.reloads_directly(model):
                raise
            # A kernel has replaced some weights by tensors of its own. Nothing has changed yet.
            # Without its record of the first load, vLLM falls back to a layerwise reload.
            logger.info("Reloading by layers, since %s", error)
            del model._ckpt_param_names
            reload.start_reload(model)
        self._repackers = _watch_cpu_repacking(model)

    def addresses(self) -> list[int]:
        """Return the addresses of the tensors that are loaded."""
        return [tensor.data_ptr() for _, tensor in direct.loadable_tensors(self._model)]

    def mark_loaded(self, name: str) -> None:
        """Tell vLLM that one of its tensors is written without its loader."""
        direct.mark_loaded(self._model, name)

    def finish(self) -> None:
        config = self._config
        device = torch.device(config.load_config.device or config.device_config.device)
        reload.finish_reload(self._model, config.model_config, device)
        for layer, repack in self._repackers.items():
            if not repack.was_called:
                repack(layer)


def discard_unfinished_reload(model: Module, config: Any) -> None:
    """Forget a reload that broke off. A layerwise reload would count its weights as arrived."""
    if not direct.reloads_directly(model):
        reload.finalize_layerwise_reload(model, config.model_config)


class _Repacker:
    """Stands in for the method that repacks a layer's experts, and notes whether it is called."""

    def __init__(self, experts: Any) -> None:
        self._experts, self.was_called = experts, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        return type(self._experts).process_weights_after_loading(self._experts, *args, **kwargs)


def _watch_cpu_repacking(model: Module) -> dict[Module, _Repacker]:
    """The CPU's kernels need experts repacked after loading, which a reload in 0.36 can omit."""
    repackers = {}
    for layer in model.modules() if current_platform.is_cpu() else ():
        method = getattr(layer, "quant_method", None)  # Only layers with weights have one.
        if isinstance(method, FusedMoEMethodBase) and method.moe_kernel:
            experts = method.moe_kernel.fused_experts
            require(experts, "process_weights_after_loading")
            repackers[layer] = experts.process_weights_after_loading = _Repacker(experts)
    return repackers


class Destination(NamedTuple):
    """Where vLLM's loader would copy one weight of a checkpoint.

    Attributes:
        views: Views of the model's tensors, each with the range in each dimension of the weight
            that the view gets.
        tensor_names: The names of those tensors in the model.
    """

    views: list[tuple[list[tuple[int, int]], torch.Tensor]]
    tensor_names: set[str]


def find_destinations(
    model: Module, weights: Mapping[str, tuple[torch.dtype, tuple[int, ...]]]
) -> dict[str, Destination]:
    """Return the destination of each weight that the loader would only copy, during a reload."""
    declared = [ParamMeta(name, dtype, shape) for name, (dtype, shape) in weights.items()]
    try:
        plan = reload.plan_loads(model, declared)
    except RuntimeError as error:  # The reload is layerwise, or vLLM quantizes as it loads.
        logger.info_once("All weights are streamed through the loader: %s", str(error))
        return {}
    return {
        name: Destination(
            views, {f"{w.module}.{w.tensor}".removeprefix(".") for w in plan.entries[name].writes}
        )
        for name in weights
        if (views := plan.get_dest(name))
    }


def first_loaded_names(model: Any) -> set[str] | None:
    """Return the names of the tensors that vLLM loaded when it started, if vLLM recorded them.

    There is no record if the server started on dummy weights or has only reloaded layerwise.
    """
    if direct.reloads_directly(model):
        require(model, "_required_params")
    names: set[str] | None = vars(model).get("_required_params")
    return names


def is_fully_loaded(tensor: torch.Tensor, elements_written: int) -> bool:
    """Report whether a load has written enough of a tensor. vLLM fills a padded tensor itself."""
    is_padded = getattr(tensor, "fill_on_reload", False)  # Only padded tensors have the flag.
    return bool(is_padded or elements_written >= utils.get_tensor_load_numel(tensor))


@contextlib.contextmanager
def as_before_loading(model: Module) -> Iterator[None]:
    """Give each layer, for a while, the meta tensors that vLLM recorded before it loaded them."""
    attributes = {layer: dict(vars(layer)) for layer in model.modules()}
    try:
        for layer in attributes:
            for registry in "_parameters", "_buffers", "_non_persistent_buffers_set":
                vars(layer)[registry] = vars(layer)[registry].copy()
            info = layerwise.get_layerwise_info(layer)
            copies = tuple(
                {name: _meta_copy(tensor) for name, tensor in tensors.items()}
                for tensors in info.restore_metadata
            )
            meta.restore_layer_on_meta(layer, dataclasses.replace(info, restore_metadata=copies))
        yield
    finally:
        for layer, before in attributes.items():
            vars(layer).clear()
            vars(layer).update(before)


def _meta_copy(tensor: torch.Tensor) -> Any:
    """Copy a meta tensor, without the wrapper by which vLLM delays a load in order to quantize."""
    copy = meta.to_meta_tensor(tensor)
    if hasattr(copy, "weight_loader"):
        copy.weight_loader = layerwise._get_original_loader(copy)
    return copy
