"""The settings and the other plug-ins with which Lockstep cannot give axolotl's own training."""

from collections.abc import Iterator
from typing import Any

from axolotl.integrations.base import PluginManager

_PARALLELISM = "context_parallel_size", "tensor_parallel_size", "expert_parallel_size"

# Each of these keys is refused if it is set, for the reason that stands beside it.
_SETTINGS = {
    "fp8": "float8 kernels need a multiple of 16 tokens, and a packed row has any number",
    "layer_offloading": "it moves the layers' weights while Lockstep checks and measures them",
    "tiled_mlp": "its layers write gradients and wait for other ranks during Lockstep's check",
    "diffusion_lm": "a diffusion model does not attend causally",
}


def refuse_conflicts(cfg: Any, plugin: object, is_supervised: bool) -> None:
    """Raise a ValueError that names everything in a validated config that rules the plug-in out."""
    conflicts = dict(_settings(cfg, is_supervised)) | dict(_other_plugins(cfg, plugin))
    if conflicts:
        problems = (f"Lockstep cannot work with {name}: {why}" for name, why in conflicts.items())
        hint = f"hint: remove either {' and '.join(conflicts)} or lockstep.axolotl.Plugin"
        raise ValueError("\n".join([*problems, f"{hint} from the config"]))


def _settings(cfg: Any, is_supervised: bool) -> Iterator[tuple[str, str]]:
    yield from ((name, why) for name, why in _SETTINGS.items() if cfg[name])
    for name in _PARALLELISM:
        if (cfg[name] or 1) > 1:
            yield name, "each rank must compute whole samples by itself"
    if cfg.rl == "ebft":
        yield "rl: ebft", "its loss reads hidden states under masks of its own"
    if is_supervised and cfg.full_determinism:
        yield "full_determinism", "measured times choose the packed batches, and so their rounding"
    if not is_supervised and cfg.lockstep_memory is not None:
        yield "lockstep_memory", "memory is planned only for supervised fine-tuning"


def _other_plugins(cfg: Any, plugin: object) -> Iterator[tuple[str, str]]:
    """axolotl takes the trainer of the first plug-in that has one, and ignores any others."""
    for name, other in PluginManager.get_instance().plugins.items():
        if other is not plugin and (trainer := other.get_trainer_cls(cfg)):
            yield name, f"that plug-in trains with its own {trainer.__name__}"
