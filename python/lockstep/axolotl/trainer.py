"""axolotl's supervised trainer, with the same steps on packed batches."""

import copy
from typing import Any, cast

from axolotl.core.trainers import AxolotlTrainer
from axolotl.utils.import_helper import get_cls_from_module_str

from lockstep import PackedTrainer


def packed_trainer_class(cfg: Any) -> type:
    """Return ``PackedTrainer``, combined with the class that axolotl would train a config with."""
    base: Any = get_cls_from_module_str(cfg.trainer_cls) if cfg.trainer_cls else AxolotlTrainer
    if issubclass(base, PackedTrainer):  # The user has combined the two already.
        return cast(type, base)

    # PackedTrainer comes first, so that axolotl's contexts surround the passes of each batch.
    class PackedAxolotlTrainer(PackedTrainer, base):  # type: ignore[misc]
        # Any overrides of a trainer_cls still count as a custom loss.
        plain_loss_classes = (AxolotlTrainer,)

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, memory=cfg.lockstep_memory, **kwargs)

        def __copy__(self) -> "PackedAxolotlTrainer":
            """Return a copy whose loss adds nothing to the counts of tokens that axolotl logs."""
            copied: PackedAxolotlTrainer = object.__new__(type(self))
            copied.__dict__ = vars(self) | {"args": copy.copy(self.args)}
            copied.args.include_tkps = False
            return copied

    return PackedAxolotlTrainer
