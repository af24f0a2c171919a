"""How TRL's trainers load a reference model, tested with 1.21."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lockstep._upstream.attributes import temporarily


@contextlib.contextmanager
def loading_models_with(load: Callable[..., Any]) -> Iterator[None]:
    """Have a trainer's constructor call a function in place of ``from_pretrained``.

    If the trainer is given a model and not a name, the reference is the only model that it loads
    this way. GRPOTrainer and RLOOTrainer have no argument for a reference.
    """
    with contextlib.ExitStack() as patches:
        for method in "dpo", "kto", "grpo", "rloo":
            if module := sys.modules.get(f"trl.trainer.{method}_trainer"):
                patches.enter_context(temporarily(module, create_model_from_path=load))
        yield
