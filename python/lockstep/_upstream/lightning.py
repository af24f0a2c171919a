"""Internals of Lightning's training loop, tested with 2.6.

Lightning has no public way to learn that it has fetched a batch ahead, to start a loader again, or
to correct its count of an epoch's batches. Resuming a ``PackedLoader`` needs all three. The
functions take the trainer of either ``lightning.pytorch`` or ``pytorch_lightning``, so this module
imports neither.
"""

from collections.abc import Mapping
from typing import Any

from lockstep._upstream import changed, require

# The fetcher for a training_step that takes ``dataloader_iter``. It never fetches ahead.
_FETCHER_WITHOUT_PREFETCHING = "_DataLoaderIterDataFetcher"


def resumed_epoch(trainer: Any) -> int:
    """Return the epoch that a resumed run is about to train.

    The public ``current_epoch`` is still one behind if the checkpoint was saved at an epoch's end.
    """
    require(trainer.fit_loop, "epoch_progress")
    return int(trainer.fit_loop.epoch_progress.current.processed)


def has_fetched_ahead(trainer: Any) -> bool:
    """Return whether Lightning holds a batch that it has taken but not yet trained on."""
    fetcher = _fetcher(trainer)  # This is None after the training has ended.
    if fetcher is None or type(fetcher).__name__ == _FETCHER_WITHOUT_PREFETCHING:
        return False
    require(fetcher, "batches")
    return bool(fetcher.batches)


def restart_loader(trainer: Any) -> None:
    """Make Lightning take a new iterator from the training loader."""
    iter(_fetcher(trainer))


def set_batches_served(trainer: Any, count: int) -> None:
    """Set how many batches of the current epoch Lightning believes it has trained on."""
    require(trainer.fit_loop.epoch_loop, "batch_progress")
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    progress.increment_by(count - progress.ready)


def replace_loader_state(checkpoint: dict[str, Any], state: Mapping[str, Any]) -> None:
    """Replace the training loader's state in a checkpoint that is about to be written."""
    try:
        checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0] = state
    except KeyError as error:
        raise changed("lightning", f"Lightning's checkpoint has no key {error}") from None


def _fetcher(trainer: Any) -> Any:
    require(trainer.fit_loop, "_data_fetcher")
    return trainer.fit_loop._data_fetcher
