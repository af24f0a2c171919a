"""Private and undocumented names of TRL's SFTTrainer, tested with 0.24 and 1.21."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from trl.trainer.sft_trainer import SFTTrainer

from lockstep._upstream import require
from lockstep._upstream.attributes import temporarily

# The attribute in which SFTTrainer counts the tokens that it logs as ``num_tokens``.
TOKEN_COUNTER = "_total_train_tokens"


def changing_the_training_data(
    trainer: SFTTrainer, change: Callable[[Any, Any], tuple[Any, Any]]
) -> AbstractContextManager[None]:
    """Pass the training dataset and the config through ``change`` before TRL tokenizes the rows.

    SFTConfig has one ``max_length`` for training and evaluation, and SFTTrainer applies it in its
    constructor. This private method is the only place that tells the two datasets apart.
    """
    require(trainer, "_prepare_dataset")
    prepare = trainer._prepare_dataset
    signature = inspect.signature(SFTTrainer._prepare_dataset)

    def prepare_changed(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(trainer, *args, **kwargs)
        given = call.arguments
        if given["dataset_name"] == "train":
            given["dataset"], given["args"] = change(given["dataset"], given["args"])
        return prepare(*call.args[1:], **call.kwargs)

    return temporarily(trainer, _prepare_dataset=prepare_changed)


def trains_on_completions_only(trainer: SFTTrainer) -> bool:
    """Return what SFTTrainer chose, by looking at the dataset if its config left that open."""
    require(trainer, "completion_only_loss")
    return bool(trainer.completion_only_loss)


def logged_tokens(trainer: SFTTrainer) -> int:
    """Return the count that SFTTrainer logs as ``num_tokens``."""
    require(trainer, TOKEN_COUNTER)
    return int(getattr(trainer, TOKEN_COUNTER))


def set_logged_tokens(trainer: SFTTrainer, count: int) -> None:
    """Replace that count, and the copy of it that waits for the next log entry."""
    require(trainer, TOKEN_COUNTER, "_metrics")
    setattr(trainer, TOKEN_COUNTER, count)
    trainer._metrics["train"]["num_tokens"] = [count]


def has_images(trainer: Any) -> bool:
    """Return whether SFTTrainer found images in its dataset, which it then leaves untokenized."""
    require(trainer, "_is_vision_dataset")
    return bool(trainer._is_vision_dataset)
