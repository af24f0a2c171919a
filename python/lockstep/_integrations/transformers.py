"""transformers.Trainer on packed batches."""

import math
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, seed_worker

from lockstep._packing import isolation as _isolation
from lockstep._packing.loader import PackedLoader
from lockstep._packing.state import Position

STATE_NAME = "lockstep_state.pt"

if not hasattr(Trainer, "get_resumed_dataloader"):
    raise ImportError(
        "PackedTrainer needs a newer transformers\nhint: pip install 'lockstep-torch[trainer]'"
    )

# Collators that only pad, so that nothing is lost by training without them.
_PADDING_COLLATORS = {
    "default_data_collator",
    "DefaultDataCollator",
    "DataCollatorForLanguageModeling",
    "DataCollatorForSeq2Seq",
    "DataCollatorWithFlattening",
    "DataCollatorWithPadding",
}
_PACKED_INPUTS = {"input_ids", "labels", "attention_mask", "position_ids"}


class PackedTrainer(Trainer):
    """A Trainer whose training batches are packed and balanced. Evaluation is unchanged.

    To pack for a subclass of Trainer, put this class before it::

        class PackedSFTTrainer(PackedTrainer, SFTTrainer): ...

    Args:
        max_tokens: The most tokens in one batch. It replaces ``per_device_train_batch_size``.
        packing_kwargs: Further arguments of ``PackedLoader``, such as ``too_long``.
        check_isolation: Whether to check before training that the model keeps samples apart.
    """

    def __init__(
        self,
        *args: Any,
        max_tokens: int,
        packing_kwargs: Mapping[str, Any] | None = None,
        check_isolation: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.max_tokens = max_tokens
        self.packing_kwargs = dict(packing_kwargs or {})
        self._saved: dict[str, Any] | None = None  # from the checkpoint that is being resumed
        if check_isolation:
            self.add_callback(_IsolationCheck(self))
        self._refuse_inexact_setups()

    def _refuse_inexact_setups(self) -> None:
        args = self.args
        if args.n_gpu > 1:
            raise ValueError(
                "nn.DataParallel cannot split a packed batch\n"
                "hint: launch one process a GPU with torchrun"
            )
        if self.get_cp_size() * self.get_sp_size() > 1:
            raise ValueError(
                "PackedTrainer cannot keep samples apart under context or sequence parallelism\n"
                "hint: turn it off, or use PackedLoader with align in a loop of your own"
            )
        if args.auto_find_batch_size:
            raise ValueError(
                "auto_find_batch_size cannot shrink a packed batch\n"
                "hint: turn it off and lower max_tokens"
            )
        if args.world_size > 1 and not args.average_tokens_across_devices:
            raise ValueError(
                "ranks hold different numbers of labels, so a mean on each would be biased\n"
                "hint: set average_tokens_across_devices=True"
            )
        if not (self.model_accepts_loss_kwargs or self.compute_loss_func):
            raise ValueError(
                "the model does not take num_items_in_batch, so batches would weigh unevenly\n"
                "hint: pass a compute_loss_func that divides the summed loss by it"
            )

    def get_train_dataloader(self) -> PackedLoader:
        if self.train_dataset is None:
            raise ValueError("training needs a train_dataset")
        loader = _UncountedLoader(self.train_dataset, self.max_tokens, **self._loader_kwargs())
        if "collate_fn" not in self.packing_kwargs and self.is_world_process_zero():
            self._warn_of_unused_inputs(loader)
        return loader

    def _loader_kwargs(self) -> dict[str, Any]:
        args = self.args
        kwargs = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "shuffle": args.train_sampling_strategy != "sequential",
            "drop_last": args.dataloader_drop_last,
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "worker_init_fn": partial(
                seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
            ),
        }
        config: Any = getattr(self.model, "config", None)
        if hasattr(config, "get_text_config"):
            config = config.get_text_config()
        if hidden_size := getattr(config, "hidden_size", None):
            kwargs["hidden_size"] = hidden_size
        if (peers := self.get_tp_size()) > 1:  # neighbouring ranks, which need the same batch
            kwargs.update(num_replicas=args.world_size // peers, rank=args.process_index // peers)

        kwargs.update(self.packing_kwargs)
        steps = kwargs.setdefault("gradient_accumulation_steps", args.gradient_accumulation_steps)
        if steps != args.gradient_accumulation_steps:
            raise ValueError("set gradient_accumulation_steps in the TrainingArguments")
        return kwargs

    def _warn_of_unused_inputs(self, loader: PackedLoader) -> None:
        hint = "hint: wrap lockstep.PackedCollator, and pass that as collate_fn in packing_kwargs"
        collator = self.data_collator
        name = getattr(collator, "__name__", type(collator).__name__)
        if name not in _PADDING_COLLATORS or getattr(collator, "mlm", False):
            warnings.warn(f"{name} is used for evaluation only\n{hint}", stacklevel=2)
        self._set_signature_columns_if_needed()
        inputs = loader.dataset[0].keys() & (self._signature_columns or ())
        if unused := inputs - _PACKED_INPUTS:
            warnings.warn(f"packed batches leave out {sorted(unused)}\n{hint}", stacklevel=2)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], torch.Tensor | int | None]:
        batches, labels = super().get_batch_samples(epoch_iterator, num_batches, device)
        if isinstance(labels, torch.Tensor):
            labels = labels.clamp(min=1)  # a step without labels has loss 0, not 0/0
        return batches, labels

    # Trainer finds its place in the data by dividing global_step by the length of an epoch, which
    # is wrong as soon as that length changes. The methods below save the loader's state with each
    # checkpoint, and take the place from there.

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        self._saved = None
        if checkpoint and not self.args.ignore_data_skip:
            path = Path(str(checkpoint), STATE_NAME)
            if not path.is_file():
                raise FileNotFoundError(
                    f"{path} is missing, so the samples already trained on are unknown\n"
                    "hint: resume from a checkpoint of PackedTrainer, or set ignore_data_skip=True"
                )
            self._saved = torch.load(path, weights_only=True)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        epochs, epoch_steps, rows, samples, _, epoch_batches, max_steps = values
        # Trainer reports speed from a batch size that packing replaces.
        batch_size = round(rows / epoch_steps)
        if args.max_steps > 0:
            samples = rows * max_steps // epoch_steps
        if self._saved is not None:
            dataloader.load_state_dict(self._saved["loader"])
            steps_left = len(dataloader) // args.gradient_accumulation_steps
            # How far global_step is ahead of a run that had today's settings all along.
            lead = self._saved["global_step"] + steps_left - (dataloader.epoch + 1) * epoch_steps
            if args.max_steps > 0:
                epochs = math.ceil((max_steps - lead) / epoch_steps)
            else:
                max_steps += lead
            if steps_left == 0:
                dataloader.set_epoch(dataloader.epoch + 1)
        self._loader: PackedLoader = dataloader
        return epochs, epoch_steps, rows, samples, batch_size, epoch_batches, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        place = super()._init_training_state(*args, **kwargs)
        self._pass = self._loader.batch_sampler._origin, self.state.global_step
        return place if self._saved is None else (self._loader.epoch, 0)

    def _run_epoch(  # type: ignore[override]  # Trainer passes keywords only
        self, *, epoch: int, steps_in_epoch: int, **kwargs: Any
    ) -> None:
        """Present the rest of a resumed epoch as the tail of an epoch whose head is skipped."""
        loader, size = self._loader, self.args.gradient_accumulation_steps
        loader.set_epoch(epoch)
        origin = loader.batch_sampler._origin
        self._pass = origin, self.state.global_step
        if origin.step or origin.epoch.history:
            skipped = max(steps_in_epoch - len(loader), size)
            steps_in_epoch = skipped + len(loader)
            kwargs["steps_trained_in_current_epoch"] = skipped
            kwargs["num_update_steps_per_epoch"] = steps_in_epoch // size
        super()._run_epoch(epoch=epoch, steps_in_epoch=steps_in_epoch, **kwargs)  # type: ignore[no-untyped-call]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # its state has done the skipping

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        if self.args.should_save:
            # Count the steps that reached the weights. The loader is one further when a signal
            # asks for a checkpoint in the middle of a step.
            origin, began = self._pass
            step = self.state.global_step
            state = self._loader._state_at(Position(origin.epoch, origin.step + step - began))
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            torch.save({"global_step": step, "loader": state}, folder / STATE_NAME)
        super()._save_checkpoint(model, trial)


class _UncountedLoader(PackedLoader):
    def _add_label_count(self, step: list[Any], position: Position) -> None:
        """Do nothing: Trainer counts the labels of a step itself."""


class _IsolationCheck(TrainerCallback):
    """Checks the model once it is wrapped, sharded and on its device."""

    def __init__(self, trainer: PackedTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        _isolation.check_isolation(self.trainer.model_wrapped)
