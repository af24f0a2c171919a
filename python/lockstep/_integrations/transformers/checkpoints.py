"""Keeps the loader's position in a file of its own in each of Trainer's checkpoints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

STATE_NAME = "lockstep_state.pt"


class RunPosition(NamedTuple):
    """How far a run has come.

    Attributes:
        global_step: The optimizer steps that have been taken.
        loader_state: The loader's state after those steps, or None to start an epoch over.
    """

    global_step: int
    loader_state: Mapping[str, Any] | None


START = RunPosition(0, None)


def save_position(checkpoint: Path, position: RunPosition) -> None:
    """Write a position into a checkpoint's directory, which need not exist yet."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    saved = {"global_step": position.global_step, "loader": position.loader_state}
    torch.save(saved, checkpoint / STATE_NAME)


def has_loader_state(checkpoint: Path) -> bool:
    """Return whether a checkpoint was trained on the loader's batches."""
    return (checkpoint / STATE_NAME).is_file()


def load_position(checkpoint: Path, ignore_data_skip: bool) -> RunPosition:
    """Read the position to resume from.

    Raises:
        FileNotFoundError: If the checkpoint has no loader state, and ``ignore_data_skip`` is false.
    """
    if ignore_data_skip:
        state = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME))
        return RunPosition(state.global_step, None)
    if not has_loader_state(checkpoint):
        raise FileNotFoundError(
            f"{checkpoint / STATE_NAME} is missing, so the samples already trained on are unknown\n"
            "hint: resume from a checkpoint of PackedTrainer, or set ignore_data_skip=True"
        )
    saved = torch.load(checkpoint / STATE_NAME, weights_only=True)
    return RunPosition(saved["global_step"], saved["loader"])
