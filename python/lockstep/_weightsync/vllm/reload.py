"""The loader of a model in a vLLM worker. Every layout in it comes from vLLM's own loading code."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any
from unittest.mock import Mock

import torch
from torch.nn import Module
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.logger import init_logger
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import direct
from vllm.platforms import current_platform

from lockstep._weightsync.layout import CASTABLE, Entry
from lockstep._weightsync.loader import Loader, Use
from lockstep._weightsync.vllm import ASLEEP
from lockstep._weightsync.vllm.rehearsal import rehearse
from lockstep.layouts import Slice

logger = init_logger("vllm.lockstep")

_SLEEP_ALLOCATORS = {"cumem": "CuMemAllocator", "xpumem": "XpuMemAllocator"}


class Reload(Loader):
    """From ``begin`` until ``finish``, whoever calls them, the model refuses to compute."""

    def __init__(self, model: Any, config: VllmConfig) -> None:
        self._model, self._config = model, config
        self._taken: dict[str, Entry] = {}
        self._addresses: list[int] | None = None
        self._views: dict[str, list[Slice]] = {}
        self._written: set[str] = set()  # vLLM's names for the tensors behind the views
        self._packers: dict[Module, Mock] = {}

    @property
    def unfinished(self) -> bool:
        return vars(self._model).get("compute_logits") is _refuse

    def rehearse(self, offered: Mapping[str, Entry]) -> dict[str, Use]:
        self._require_loadable()
        with set_current_vllm_config(self._config):
            self._drop_buffered()
            taken = rehearse(self._model, offered, self._config.quant_config is not None)
        self._taken = {name: entry for name, entry in offered.items() if name in taken}
        self._addresses = None
        return taken

    def _require_loadable(self) -> None:
        require_weights_awake()
        experts = (getattr(module, "moe_config", None) for module in self._model.modules())
        configs = [getattr(config, "moe_parallel_config", None) for config in experts]
        if any(getattr(c, "enable_eplb", False) for c in [self._config.parallel_config, *configs]):
            raise ValueError(
                "vLLM balances the load of its experts, which moves them, but its loader would "
                "write each expert to the place that it had at first\n"
                "hint: start vLLM without --enable-eplb"
            )

    def _drop_buffered(self) -> None:
        """A reload by layers counts what arrives, so it must not count a broken one's too."""
        if self.unfinished and not direct.reloads_directly(self._model):
            reload.finalize_layerwise_reload(self._model, self._config.model_config)

    def begin(self) -> Mapping[str, list[Slice]]:
        self._require_loadable()
        model = self._model
        with set_current_vllm_config(self._config):
            self._drop_buffered()
            model.compute_logits = _refuse  # which, unlike forward, no CUDA graph replays
            self._start()
            self._packers = _watch_cpu_packers(model)
            addresses = [tensor.data_ptr() for _, tensor in direct.loadable_tensors(model)]
            if addresses != self._addresses:
                self._addresses = addresses
                self._locate()
        for name in self._written:
            direct.mark_loaded(model, name)
        return self._views

    def _start(self) -> None:
        try:
            reload.start_reload(self._model)
        except RuntimeError as error:
            if not direct.reloads_directly(self._model):
                raise
            # A kernel has taken some weights for its own. Nothing has changed yet, and without
            # this record of the first load, vLLM builds each layer anew.
            logger.info("Reloading by layers, since %s", error)
            del self._model._ckpt_param_names
            reload.start_reload(self._model)

    def _locate(self) -> None:
        self._views, self._written = {}, set()
        declared = [ParamMeta(name, e.dtype, e.shape) for name, e in self._taken.items()]
        try:
            plan = reload.plan_loads(self._model, declared)
        except RuntimeError as error:  # as under a reload by layers, or online quantization
            logger.info_once("All weights are streamed through the loader: %s", str(error))
            return
        for name, entry in self._taken.items():
            if slices := _slices(entry, plan.get_dest(name) or []):
                self._views[name] = slices
                writes = plan.entries[name].writes
                self._written |= {f"{w.module}.{w.tensor}".removeprefix(".") for w in writes}

    def load(self, weights: Mapping[str, torch.Tensor]) -> None:
        with set_current_vllm_config(self._config):
            self._model.load_weights(weights.items())

    @torch.inference_mode()
    def finish(self) -> None:
        config = self._config
        device = torch.device(config.load_config.device or config.device_config.device)
        with set_current_vllm_config(config):
            reload.finish_reload(self._model, config.model_config, device)
            for layer, pack in self._packers.items():
                if not pack.called:
                    pack(layer)
        del self._model.compute_logits


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "a weight sync broke off, so this model has a mix of old and new weights\n"
        "hint: leave the server paused until a sync has finished"
    )


def require_weights_awake() -> None:
    """Raise if sleep mode has unmapped the weights' memory. The KV cache may be asleep.

    The allocator is asked, since /is_sleeping is also true of a server that is only paused.
    """
    for module, kind in _SLEEP_ALLOCATORS.items():
        allocators = getattr(sys.modules.get(f"vllm.device_allocator.{module}"), kind, None)
        allocator = allocators and allocators.instance
        allocations = allocator.pointer_to_data.values() if allocator else ()
        if any(each.is_asleep and each.tag == "weights" for each in allocations):
            raise RuntimeError(f"vLLM {ASLEEP}\nhint: call wake_up(tags=['weights']) first")


def _watch_cpu_packers(model: Module) -> dict[Module, Mock]:
    """Return what packs each layer's experts on a CPU. vLLM 0.36 forgets that in a reload."""
    packers = {}
    for layer in model.modules():
        kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
        if kernel and current_platform.is_cpu():
            experts = kernel.fused_experts
            pack = functools.partial(type(experts).process_weights_after_loading, experts)
            packers[layer] = experts.process_weights_after_loading = Mock(wraps=pack)
    return packers


def _slices(entry: Entry, places: Sequence[tuple[Any, torch.Tensor]]) -> list[Slice]:
    """Return the loader's places for a weight, unless it reorders or casts in a way of its own."""
    dtypes = {dest.dtype for _, dest in places}
    castable = len(dtypes) == 1 and (dtypes == {entry.dtype} or {entry.dtype, *dtypes} <= CASTABLE)
    if not castable or any(dest.ndim != len(box) for box, dest in places):
        return []
    return [Slice(dest, entry.shape, [low for low, _ in box]) for box, dest in places]


def in_worker(model: Any, config: Any, tp_rank: int | None, tp_size: int | None) -> Reload:
    """Return the loader of a model, for ``layouts.vllm``."""
    configs = [config, *(getattr(module, "vllm_config", None) for module in model.modules())]
    config = next((each for each in configs if isinstance(each, VllmConfig)), None)
    if config is None:
        raise ValueError(
            f"{type(model).__name__} does not keep vLLM's config\n"
            "hint: pass worker.vllm_config as config"
        )
    group = parallel_state.get_tp_group()
    for name, given, real in (
        ("tp_rank", tp_rank, group.rank_in_group),
        ("tp_size", tp_size, group.world_size),
    ):
        if given not in (None, real):
            raise ValueError(f"{name} is {given}, but this worker's is {real}\nhint: leave it out")
    return Reload(model, config)
