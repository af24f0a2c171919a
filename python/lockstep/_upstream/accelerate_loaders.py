"""The attributes by which accelerate knows a DataLoader that it has prepared.

Tested with accelerate 1.10 and later.
"""

import inspect
import sys
from typing import Any

from lockstep._upstream import changed


class PreparedForAccelerate:
    """A DataLoader with this base is already divided among ranks, and has a state to save.

    ``Accelerator.prepare`` returns such a loader as it is, instead of dividing it again.
    ``Accelerator.save_state`` and ``load_state`` include the loader's state.
    """

    _is_accelerate_prepared = True
    use_stateful_dataloader = True


def require_accelerate_support() -> None:
    """Raise if accelerate has been imported, and no longer looks for those attributes."""
    if (accelerate := sys.modules.get("accelerate")) is None:
        return
    from accelerate import checkpointing

    _require_mention(accelerate.Accelerator.prepare_data_loader, "_is_accelerate_prepared")
    _require_mention(checkpointing.save_accelerator_state, "use_stateful_dataloader")
    _require_mention(checkpointing.load_accelerator_state, "use_stateful_dataloader")


def _require_mention(function: Any, name: str) -> None:
    code = inspect.unwrap(function).__code__
    if name not in (*code.co_consts, *code.co_names):
        raise changed("accelerate", f"accelerate's {function.__name__} does not read {name}")
