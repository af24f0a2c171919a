"""A plug-in for axolotl, which ``plugins: [lockstep.axolotl.Plugin]`` in a config turns on.

axolotl's supervised trainer is combined with ``PackedTrainer``, and the models of its other
trainers get ``pack_model``. The plug-in uses only the public names of Lockstep.
"""

import logging
import os
from typing import Any

from axolotl.integrations.base import BasePlugin

from lockstep import pack_model
from lockstep.axolotl.refusals import refuse_conflicts
from lockstep.axolotl.trainer import packed_trainer_class

__all__ = ["Plugin"]

# These settings keep the logits out of memory, as Lockstep's head does. They also hide the logits
# from the check that a model's loss is their cross-entropy, without which no step can be packed.
_FUSED_LOSSES = "cut_cross_entropy", "liger_fused_linear_cross_entropy"

log = logging.getLogger("lockstep")


class Plugin(BasePlugin):  # type: ignore[misc]
    """Makes axolotl take the same steps with less computation.

    axolotl calls these methods in the order in which they are defined. ``cfg`` is its config, in
    which a key that was not set is None.
    """

    def register(self, cfg: Any) -> None:
        """Let Lockstep's head replace a fused loss. The config has not been validated yet."""
        if not _is_supervised(cfg) or cfg.get("liger_use_token_scaling"):  # That is another loss.
            return
        for name in filter(cfg.get, _FUSED_LOSSES):
            _say(f"{name} is turned off, since Lockstep's head does its job")
        # Cut Cross Entropy's plug-in turns its loss on unless the config says otherwise.
        cfg.update(dict.fromkeys(_FUSED_LOSSES, False))

    def get_input_args(self) -> str:
        """Name the class that adds Lockstep's keys to the config."""
        return "lockstep.axolotl.keys.LockstepKeys"

    def load_datasets(self, cfg: Any, preprocess: bool = False) -> None:
        """Refuse a config before any time is spent on it, and leave the datasets to axolotl."""
        refuse_conflicts(cfg, self, _is_supervised(cfg))

    def post_model_load(self, cfg: Any, model: Any) -> None:
        """Pack a policy or a reference, which a trainer may already run in its constructor."""
        if not _is_supervised(cfg):
            pack_model(model)

    def get_trainer_cls(self, cfg: Any) -> type | None:
        """Return the class for supervised training, or None to keep axolotl's own trainer."""
        return packed_trainer_class(cfg) if _is_supervised(cfg) else None

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        """Pack a reference that the trainer has loaded by itself, and say what will differ."""
        # A script that passes its own datasets to axolotl has not been refused yet.
        refuse_conflicts(cfg, self, _is_supervised(cfg))
        if not _is_supervised(cfg):
            _say("each call of the model skips padding and computes shared prefixes once")
            if getattr(trainer, "ref_model", None) is not None:
                pack_model(trainer.ref_model)
        if cfg.rl in ("orpo", "simpo"):
            _drop_mean_logits(trainer)
        if cfg.sample_packing and not cfg.attn_decontaminates_packing:
            _say(
                "with this attn_implementation, axolotl lets the samples of a row see each other; "
                "they are kept apart in every call that Lockstep packs"
            )


def _is_supervised(cfg: Any) -> bool:
    return not any(map(cfg.get, ["rl", "reward_model", "process_reward_model"]))


def _drop_mean_logits(trainer: Any) -> None:
    """Keep a trainer from logging two means that include the padding, which is not computed."""
    store_metrics = trainer.store_metrics

    def store_the_others(metrics: dict[str, float], train_eval: str = "train") -> None:
        store_metrics(
            {name: metrics[name] for name in metrics if "logits/" not in name}, train_eval
        )

    trainer.store_metrics = store_the_others
    _say("logits/chosen and logits/rejected are not logged, since they average over the padding")


def _say(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":  # There may be no process group yet.
        log.warning("lockstep: %s", message)
