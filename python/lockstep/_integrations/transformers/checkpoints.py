"""Keeps the loader's position in Trainer's checkpoints."""

from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from lockstep._integrations.transformers.epochs import TrainerLoader, TrainerStream

STATE_NAME = "lockstep_state.pt"


class LoaderRun:
    """One call of ``train`` on the loader's batches."""

    def __init__(
        self, loader: TrainerLoader | TrainerStream, epochs: int, ignore_data_skip: bool
    ) -> None:
        self.loader, self.epochs, self.ignore_data_skip = loader, epochs, ignore_data_skip
        self.before_step: tuple[int, dict[str, Any]] | None = None
        self.saved_step: int | None = None

    def save(self, directory: Path, step: int) -> None:
        """The loader is a step further when a signal asks for a checkpoint in the middle of one."""
        in_step = self.before_step and self.before_step[0] == step and self.before_step[1]
        directory.mkdir(parents=True, exist_ok=True)
        saved = {"global_step": step, "loader": in_step or self.loader.state_dict()}
        torch.save(saved, directory / STATE_NAME)
        self.saved_step = step


def has_loader_state(directory: Path) -> bool:
    return (directory / STATE_NAME).is_file()


def read_checkpoint(directory: Path, ignore_data_skip: bool) -> dict[str, Any]:
    if ignore_data_skip:
        state = TrainerState.load_from_json(str(directory / TRAINER_STATE_NAME))
        return {"global_step": state.global_step, "loader": None}
    if not has_loader_state(directory):
        raise FileNotFoundError(
            f"{directory / STATE_NAME} is missing, so the samples already trained on are unknown\n"
            "hint: resume from a checkpoint of PackedTrainer, or set ignore_data_skip=True"
        )
    saved: dict[str, Any] = torch.load(directory / STATE_NAME, weights_only=True)
    return saved
