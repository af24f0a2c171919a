"""Puts weights into the model of a vLLM worker, wherever vLLM's own loading code would."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config

from lockstep._upstream.vllm import reloading
from lockstep._weightsync.layout import CASTABLE, Entry
from lockstep._weightsync.loader import Loader, WeightUse
from lockstep._weightsync.slices import Slice
from lockstep._weightsync.vllm.dry_run import dry_run


class VllmLoader(Loader):
    """Each run is one of vLLM's reloads. From ``begin`` to ``finish`` the model cannot compute.

    Args:
        model: The worker's model.
        config: The worker's VllmConfig, or None to use the one that the model keeps.
    """

    def __init__(self, model: Any, config: Any) -> None:
        config = reloading.find_config(model) if config is None else config
        if not isinstance(config, VllmConfig):
            problem = (
                f"{type(model).__name__} does not keep vLLM's config"
                if config is None
                else f"config is a {type(config).__name__}, not a VllmConfig"
            )
            raise ValueError(f"{problem}\nhint: pass worker.vllm_config as config")
        self._model, self._config = model, config
        self._reload: reloading.Reload | None = None
        self._used: dict[str, Entry] = {}
        # The views stay valid for as long as the model's tensors keep their addresses.
        self._addresses: list[int] | None = None
        self._views: dict[str, list[Slice]] = {}
        self._viewed_tensors: set[str] = set()

    def dry_run(self, offered: Mapping[str, Entry]) -> dict[str, WeightUse]:
        self._require_loadable()
        with set_current_vllm_config(self._config):
            self._discard_unfinished_reload()
            uses = dry_run(self._model, offered, self._config.quant_config is not None)
        self._used = {name: entry for name, entry in offered.items() if name in uses}
        self._addresses = None
        return uses

    def begin(self) -> Mapping[str, list[Slice]]:
        self._require_loadable()
        with set_current_vllm_config(self._config):
            self._discard_unfinished_reload()
            reloading.block_computing(self._model, _refuse_to_compute)
            self._reload = reload = reloading.Reload(self._model, self._config)
            if (addresses := reload.addresses()) != self._addresses:
                self._addresses = addresses
                self._find_views()
        for name in self._viewed_tensors:
            reload.mark_loaded(name)
        return self._views

    def load(self, weights: Mapping[str, torch.Tensor]) -> None:
        with set_current_vllm_config(self._config):
            self._model.load_weights(weights.items())

    @torch.inference_mode()
    def finish(self) -> None:
        assert self._reload
        with set_current_vllm_config(self._config):
            self._reload.finish()
        self._reload = None
        reloading.unblock_computing(self._model)

    def _require_loadable(self) -> None:
        if reloading.weights_are_asleep():
            raise RuntimeError(
                "vLLM cannot be synced while its weights are asleep\n"
                "hint: call wake_up(tags=['weights']) first"
            )
        if reloading.balances_experts(self._model, self._config):
            raise ValueError(
                "vLLM balances the load of its experts, which moves them, but its loader would "
                "write each expert to the place that it had at first\n"
                "hint: start vLLM without --enable-eplb"
            )

    def _discard_unfinished_reload(self) -> None:
        # The model is asked, because the unfinished reload may be that of another loader.
        if reloading.is_blocked_by(self._model, _refuse_to_compute):
            reloading.discard_unfinished_reload(self._model, self._config)

    def _find_views(self) -> None:
        self._views, self._viewed_tensors = {}, set()
        weights = {name: (entry.dtype, entry.shape) for name, entry in self._used.items()}
        for name, destination in reloading.find_destinations(self._model, weights).items():
            if slices := _as_slices(self._used[name], destination):
                self._views[name] = slices
                self._viewed_tensors |= destination.tensor_names


def _refuse_to_compute(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "a weight sync broke off, so this model has a mix of old and new weights\n"
        "hint: leave the server paused until a sync has finished"
    )


def _as_slices(entry: Entry, destination: reloading.Destination) -> list[Slice]:
    """Return a weight's destination as slices, or none if the loader reshapes or converts it."""
    views = destination.views
    dtypes = {view.dtype for _, view in views}
    castable = len(dtypes) == 1 and (dtypes == {entry.dtype} or {entry.dtype, *dtypes} <= CASTABLE)
    if not castable or any(view.ndim != len(ranges) for ranges, view in views):
        return []
    return [Slice(view, entry.shape, [low for low, _ in ranges]) for ranges, view in views]
