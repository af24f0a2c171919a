"""A Lightning callback that lets a ``PackedLoader`` resume exactly.

Lightning finds the callback through an entry point, so it is part of every Lightning run on a
machine that has Lockstep. It does nothing unless the training loader is a ``PackedLoader``, and
then it corrects two things:

- A resumed run ends its epoch once the saved and the new batches add up to the loader's length.
  With another number of ranks or another ``max_tokens``, that would be too early or too late.
- Lightning fetches one batch ahead from a stream, and a checkpoint must not count that batch.
"""

from typing import TYPE_CHECKING, Any

import lockstep
from lockstep._errors import InputError
from lockstep._upstream import lightning as upstream

if TYPE_CHECKING:
    from lockstep import PackedLoader


def for_lightning() -> Any:
    """Return the callback for the package ``lightning``."""
    from lightning.pytorch import Callback

    return _new_callback(Callback, for_lightning)


def for_pytorch_lightning() -> Any:
    """Return the callback for the package ``pytorch_lightning``, which has classes of its own."""
    from pytorch_lightning import Callback

    return _new_callback(Callback, for_pytorch_lightning)


def _new_callback(base: type, factory: Any) -> Any:
    # Pickle cannot import a class that is made at run time, so it calls the factory again.
    return type("Lockstep", (_Hooks, base), {"__reduce__": lambda _: (factory, ())})()


class _Hooks:
    def on_train_start(self, trainer: Any, module: Any) -> None:
        if (loader := _packed_loader(trainer)) is None:
            return
        accumulation = loader.gradient_accumulation_steps
        if module.automatic_optimization and trainer.accumulate_grad_batches != accumulation:
            raise InputError(
                f"Lightning takes {trainer.accumulate_grad_batches} batches for a step, but the "
                f"loader weighs them in steps of {accumulation}",
                "give the loader gradient_accumulation_steps=trainer.accumulate_grad_batches",
                ["gradient_accumulation_steps"],
            )
        if trainer.ckpt_path is not None:
            _align_with_resumed_loader(trainer, loader)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loader = _packed_loader(trainer)
        if loader is not None and upstream.has_fetched_ahead(trainer):
            upstream.replace_loader_state(checkpoint, loader.state_dict(without_last_batch=True))


def _align_with_resumed_loader(trainer: Any, loader: "PackedLoader") -> None:
    """Make Lightning and the loader agree on the epoch, and on how much of the epoch is left."""
    epoch = upstream.resumed_epoch(trainer)
    if loader.steps_left is None:  # The dataset is a stream.
        if loader.epoch != epoch:  # Lightning has already fetched from the epoch that ended.
            loader.set_epoch(epoch)
            upstream.restart_loader(trainer)
    elif trainer.num_training_batches == len(loader):  # limit_train_batches has not cut the epoch.
        # Count the batches of this epoch as if they had been served with the present settings.
        served = len(loader) - loader.steps_left * loader.gradient_accumulation_steps
        upstream.set_batches_served(trainer, served if loader.epoch == epoch else 0)


def _packed_loader(trainer: Any) -> "PackedLoader | None":
    loader = trainer.train_dataloader
    # The first test spares a program that does not use Lockstep the import of the loader.
    if hasattr(loader, "steps_left") and isinstance(loader, lockstep.PackedLoader):
        return loader
    return None
