"""A callback that Lightning finds by an entry point, and that does nothing for other loaders.

A resumed Lightning run ends its epoch once the batches that the saved run took and the new ones
add up to the loader's length. With other ranks or another budget that is too early or too late.
And from a stream it fetches one batch ahead, which a checkpoint must not count.
"""

import sys
from typing import Any


def for_lightning() -> Any:
    from lightning.pytorch import Callback

    return type("Lockstep", (_Hooks, Callback), {"__reduce__": lambda _: (for_lightning, ())})()


def for_pytorch_lightning() -> Any:
    from pytorch_lightning import Callback

    reduce = {"__reduce__": lambda _: (for_pytorch_lightning, ())}
    return type("Lockstep", (_Hooks, Callback), reduce)()


class _Hooks:
    def on_train_start(self, trainer: Any, module: Any) -> None:
        if (loader := _loader_of(trainer)) is None:
            return
        size = loader.gradient_accumulation_steps
        if module.automatic_optimization and trainer.accumulate_grad_batches != size:
            raise ValueError(
                f"Lightning takes {trainer.accumulate_grad_batches} batches for a step, but the "
                f"loader weighs them in steps of {size}\n"
                "hint: give the loader gradient_accumulation_steps=trainer.accumulate_grad_batches"
            )
        if trainer.ckpt_path is None:
            return
        epoch = trainer.fit_loop.epoch_progress.current.processed
        if loader.steps_left is None:
            if loader.epoch != epoch:  # Lightning has already fetched from the epoch that ended
                loader.set_epoch(epoch)
                iter(trainer.fit_loop._data_fetcher)
            return
        if trainer.num_training_batches != len(loader):
            return

        # Count the batches of this epoch as if they had been served with today's settings.
        same_epoch = loader.epoch == epoch
        served = len(loader) - loader.steps_left * size if same_epoch else 0
        progress = trainer.fit_loop.epoch_loop.batch_progress.current
        progress.increment_by(served - progress.ready)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loader, fetcher = _loader_of(trainer), trainer.fit_loop._data_fetcher
        if loader is not None and getattr(fetcher, "batches", None) and "loops" in checkpoint:
            saved = checkpoint["loops"]["fit_loop"]["state_dict"]
            saved["combined_loader"] = [loader.state_dict(without_last_batch=True)]


def _loader_of(trainer: Any) -> Any:
    loader, lockstep = trainer.train_dataloader, sys.modules["lockstep"]
    is_ours = hasattr(loader, "steps_left") and isinstance(loader, lockstep.PackedLoader)
    return loader if is_ours else None
