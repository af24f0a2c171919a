"""Packed batches, weight sync and offloading for distributed PyTorch training.

The bundled ``lockstep`` binary makes every plan, and this package carries the plans out. To skip
padding and repeated prompts under any trainer, start with ``pack_model``. The README says when to
use the trainers or ``PackedLoader`` instead, and docs/architecture.md describes the code.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lockstep import collective as collective
    from lockstep import layouts as layouts
    from lockstep._data.balance import balance as balance
    from lockstep._data.batches.collator import PackedCollator as PackedCollator
    from lockstep._data.loader import PackedLoader as PackedLoader
    from lockstep._data.model_check.isolation import check_isolation as check_isolation
    from lockstep._data.plans.batch import PackedBatch as PackedBatch
    from lockstep._data.plans.batch import Piece as Piece
    from lockstep._data.rows.dataset import PackedDataset as PackedDataset
    from lockstep._data.sampler import PackedSampler as PackedSampler
    from lockstep._data.step import pack_step as pack_step
    from lockstep._distributed.roles import role_mesh as role_mesh
    from lockstep._integrations.multipack import (
        MultipackDistributedBatchSampler as MultipackDistributedBatchSampler,
    )
    from lockstep._integrations.transformers import PackedTrainer as PackedTrainer
    from lockstep._integrations.trl.online import PackedGRPOTrainer as PackedGRPOTrainer
    from lockstep._integrations.trl.online import PackedRLOOTrainer as PackedRLOOTrainer
    from lockstep._integrations.trl.preferences import PackedDPOTrainer as PackedDPOTrainer
    from lockstep._integrations.trl.preferences import PackedKTOTrainer as PackedKTOTrainer
    from lockstep._integrations.trl.reward import PackedRewardTrainer as PackedRewardTrainer
    from lockstep._integrations.trl.sft import PackedSFTTrainer as PackedSFTTrainer
    from lockstep._model.cost import Cost as Cost
    from lockstep._model.log_probs import log_probs as log_probs
    from lockstep._model.targets import Targets as Targets
    from lockstep._offload import OffloadedOptimizer as OffloadedOptimizer
    from lockstep._offload import accumulate as accumulate
    from lockstep._offload import offload as offload
    from lockstep._offload import offload_optimizer as offload_optimizer
    from lockstep._offload import offload_pretrained as offload_pretrained
    from lockstep._offload import save_offload_plan as save_offload_plan
    from lockstep._offload import score as score
    from lockstep._pack_model import pack_model as pack_model
    from lockstep._weightsync import WeightSync as WeightSync

    __version__: str
else:
    # Names load on first use, so that the command line does not wait for torch, and only
    # what wraps transformers or TRL needs them.
    _MODULES = {
        "Cost": "_model.cost",
        "MultipackDistributedBatchSampler": "_integrations.multipack",
        "OffloadedOptimizer": "_offload",
        "PackedBatch": "_data.plans.batch",
        "PackedCollator": "_data.batches.collator",
        "PackedDPOTrainer": "_integrations.trl.preferences",
        "PackedDataset": "_data.rows.dataset",
        "PackedGRPOTrainer": "_integrations.trl.online",
        "PackedKTOTrainer": "_integrations.trl.preferences",
        "PackedLoader": "_data.loader",
        "PackedRLOOTrainer": "_integrations.trl.online",
        "PackedRewardTrainer": "_integrations.trl.reward",
        "PackedSFTTrainer": "_integrations.trl.sft",
        "PackedSampler": "_data.sampler",
        "PackedTrainer": "_integrations.transformers",
        "Piece": "_data.plans.batch",
        "Targets": "_model.targets",
        "WeightSync": "_weightsync",
        "accumulate": "_offload",
        "balance": "_data.balance",
        "check_isolation": "_data.model_check.isolation",
        "log_probs": "_model.log_probs",
        "offload": "_offload",
        "offload_optimizer": "_offload",
        "offload_pretrained": "_offload",
        "role_mesh": "_distributed.roles",
        "pack_model": "_pack_model",
        "pack_step": "_data.step",
        "save_offload_plan": "_offload",
        "score": "_offload",
    }
    _SUBMODULES = ["collective", "layouts"]
    __all__ = sorted([*_MODULES, *_SUBMODULES])

    def __getattr__(name):
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("lockstep-torch")
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _MODULES:
            # axolotl looks this name up if a config gives the module in place of its class.
            hint = "\nhint: the plug-in is lockstep.axolotl.Plugin" if name == "axolotl" else ""
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return __all__
