"""The Trainer itself."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, seed_worker

from lockstep import PackedCollator, Targets
from lockstep._integrations.transformers import overrides
from lockstep._integrations.transformers.checkpoints import LoaderRun, read_checkpoint
from lockstep._integrations.transformers.choice import BatchChoice
from lockstep._integrations.transformers.collators import (
    EachAlone,
    default_collator,
    only_pads,
    without_padding,
)
from lockstep._integrations.transformers.epochs import StreamEpochs, TrainerLoader, TrainerStream
from lockstep._integrations.transformers.neftune import noisy_embeddings
from lockstep._integrations.transformers.token_counts import tokens_in_step
from lockstep._integrations.trl.sft import SFTSupport
from lockstep._upstream.attributes import temporarily


class PackedTrainer(SFTSupport, Trainer):
    """A Trainer whose training batches come from a ``PackedLoader``.

    To pack for a subclass of Trainer, put this class before it::

        class PackedSFTTrainer(PackedTrainer, SFTTrainer): ...

    A loss of the subclass's or the user's own gets those batches only if it gives the same gradient
    on them. Otherwise Trainer's own micro-batches run over ``pack_model``.

    Args:
        max_tokens: The most tokens in one batch. It replaces ``per_device_train_batch_size``.
        packing_kwargs: Further arguments of ``PackedLoader``, such as ``too_long``.
        check_isolation: Whether to check the batches on the model and the loss before training.
    """

    def __init__(
        self,
        *args: Any,
        max_tokens: int,
        packing_kwargs: Mapping[str, Any] | None = None,
        check_isolation: bool = True,
        **kwargs: Any,
    ) -> None:
        self.max_tokens = max_tokens
        self.packing_kwargs = {"check_isolation": check_isolation, **(packing_kwargs or {})}
        self._own_batches: Callable[[], contextlib.AbstractContextManager[None]] | None = None
        self._check_sft_hook()
        loss = overrides.own_loss(self, kwargs.get("compute_loss_func"))
        self._keeps_sft_limit = bool(loss or overrides.own_batches(self))
        super().__init__(*args, **kwargs)
        self._refuse_inexact_setups()
        self._noise_alpha = self.neftune_noise_alpha
        self._run: LoaderRun | None = None
        self._saved: dict[str, Any] | None = None  # from the checkpoint that is being resumed
        self._choice: BatchChoice | None = None
        self._loss_is_checked = False
        self._tokens_before_step, self._tokens_in_step = (0, 0), 0
        self._stream_epochs = StreamEpochs(self)
        self.add_callback(_Callback(self))
        self.add_callback(self._stream_epochs)
        if not (args[2] if len(args) > 2 else kwargs.get("data_collator")):
            self.data_collator = default_collator(self, keeps_columns=bool(self._own_loss))

    @property
    def _own_loss(self) -> str | None:
        return overrides.own_loss(self, self.compute_loss_func)

    def _refuse_inexact_setups(self) -> None:
        if self.args.n_gpu > 1:
            raise ValueError(
                "nn.DataParallel cannot split a packed batch\n"
                "hint: launch one process a GPU with torchrun"
            )
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        if any(getattr(parallelism, name, 1) > 1 for name in ("cp_size", "sp_size")):
            raise ValueError(
                "PackedTrainer cannot keep samples apart under context or sequence parallelism\n"
                "hint: turn it off, and pass packing_kwargs={'context_parallel': True}"
            )
        uses = {
            "label_smoothing_factor": self.label_smoother,
            "neftune_noise_alpha": self.neftune_noise_alpha,
        }
        for option in filter(self.packing_kwargs.get, ("context_parallel", "share_prefixes")):
            # With a loss of its own, the trainer shares prefixes through pack_model.
            needs = [self._own_loss] if option == "context_parallel" else []
            for name in filter(None, [*needs, *filter(uses.get, uses)]):
                raise ValueError(
                    f"{name} needs each sample's tokens side by side, which {option} ends\n"
                    "hint: leave one of them out"
                )
        if self.args.auto_find_batch_size:
            raise ValueError(
                "auto_find_batch_size cannot shrink a packed batch\n"
                "hint: turn it off and lower max_tokens"
            )

    def _choose_batches(self, checkpoint: Path | None = None) -> BatchChoice:
        """Choose once, and again for each checkpoint whose position in the data is resumed."""
        checkpoint = None if self.args.ignore_data_skip else checkpoint
        if self._choice is None or checkpoint:
            self._choice = BatchChoice(self, checkpoint, super().get_batch_samples)
            self._own_batches = self._choice.own_batches
            self._loss_is_checked = self._choice.loss_is_checked
        return self._choice

    def get_train_dataloader(self) -> Any:
        if (choice := self._choose_batches()).own_batches:
            with self._keeping_masks():
                return super().get_train_dataloader()
        return self._new_loader() if (loader := choice.take_loader()) is None else loader

    def _new_loader(self) -> TrainerLoader | TrainerStream:
        if self.train_dataset is None:
            raise ValueError("training needs a train_dataset")
        is_stream = isinstance(dataset := self.train_dataset, IterableDataset)
        dataset = dataset if is_stream else without_padding(dataset, self.data_collator)
        kind = TrainerStream if is_stream else TrainerLoader
        # Autocast is so that the check runs the kernels that training will.
        with self.accelerator.autocast(), _hinting_at_packing_kwargs():
            return kind(dataset, self.max_tokens, **self._loader_kwargs())

    def _loader_kwargs(self) -> dict[str, Any]:
        args = self.args
        kwargs = {
            "model": self.model,
            "device": args.device,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "shuffle": getattr(args, "train_sampling_strategy", None) != "sequential",
            "drop_last": args.dataloader_drop_last,
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
            "worker_init_fn": partial(
                seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
            ),
            "process_group": self._data_parallel_group,
        }
        if not only_pads(self.data_collator, self.model):
            collator = self._get_collator_with_removed_columns(self.data_collator, "training")
            self._set_signature_columns_if_needed()
            kwargs["collate_fn"] = EachAlone(collator, self._signature_columns or ())

        kwargs = self._with_sft_defaults(kwargs | self.packing_kwargs)
        steps = kwargs.setdefault("gradient_accumulation_steps", args.gradient_accumulation_steps)
        if steps != args.gradient_accumulation_steps:
            raise ValueError("set gradient_accumulation_steps in the TrainingArguments")
        return kwargs

    @cached_property
    def _data_parallel_group(self) -> Any:
        """Tensor-parallel peers are neighbouring ranks, and need the same batches."""
        peers, world = self.get_tp_size(), self.args.world_size
        if peers == 1:
            return None
        groups = [list(range(first, world, peers)) for first in range(peers)]
        return dist.new_subgroups_by_enumeration(groups)[0]

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._keeping_masks():
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._keeping_masks():
            return super().get_test_dataloader(*args, **kwargs)

    def _keeping_masks(self) -> contextlib.AbstractContextManager[None]:
        """Let PackedCollator see the loss masks, so that evaluation counts what training does."""
        removes = self.args.remove_unused_columns and type(self.data_collator) is not PackedCollator
        return temporarily(self.args, remove_unused_columns=removes)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        if self._own_batches:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._run:
            self._run.before_step = self.state.global_step, self._run.loader.state_dict()
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        if not batches:  # or Trainer would go on asking for as many steps as it expected
            self.control.should_epoch_stop = True
        elif self._is_sft() or self.args.include_num_input_tokens_seen not in ("no", False):
            self._tokens_in_step = tokens_in_step(self, batches)
            self._tokens_before_step = self.state.num_input_tokens_seen, self._sft_tokens()
        return batches, batches[0]["num_items_in_batch"] if batches else None

    def training_step(
        self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Any:
        """Have the loss computed as for a step of this batch alone, and weigh it by its share.

        Trainers, models and loss functions disagree on who divides by what when a step has
        several batches or ranks. With one of each they all give the mean.
        """
        if self._own_batches:
            with self._own_batches():
                return super().training_step(model, inputs, num_items_in_batch)
        share, compute_loss = inputs["loss_share"], self.compute_loss
        targets = Targets(inputs) if "past_key_values" in inputs else None
        if targets:  # what it computes, which is not always what it owns
            share = len(targets.labels) / inputs["num_items_in_batch"]
        count = (share * inputs["num_items_in_batch"]).round().long().clamp(min=1)
        replicas = self.args.world_size // self.get_tp_size()

        def weighed(*args: Any, **kwargs: Any) -> Any:
            loss = compute_loss(*args, **kwargs)
            return torch.where(share > 0, loss * share * replicas, 0)  # a mean of nothing is NaN

        with (
            temporarily(self.args, average_tokens_across_devices=False),
            temporarily(self, current_gradient_accumulation_steps=1, compute_loss=weighed),
            noisy_embeddings(self.model, self._noise_alpha, inputs),
            self._with_sft_targets(inputs, targets) as inputs,
        ):
            inputs = {**inputs, "num_items_in_batch": count}
            if self._loss_is_checked:  # Trainer's batches lack the key, so the loss may add it.
                del inputs["num_items_in_batch"]
            return super().training_step(model, inputs, count)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        self._saved = self._run = None
        directory = Path(str(checkpoint)) if checkpoint else None
        self._choose_batches(directory)
        if self._own_batches:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        if directory:
            self._saved = read_checkpoint(directory, self.args.ignore_data_skip)
        with (
            temporarily(self.args, ignore_data_skip=self.args.ignore_data_skip),
            temporarily(self, neftune_noise_alpha=None),  # since training_step adds the noise
        ):
            try:
                return super().train(resume_from_checkpoint, *args, **kwargs)
            finally:
                self._end_pass()

    def _end_pass(self) -> None:
        if self._run and isinstance(self._run.loader, TrainerLoader):
            self._run.loader.end_pass()

    def set_initial_training_values(
        self, args: TrainingArguments, dataloader: Any, *others: Any, **named: Any
    ) -> Any:
        usual: Any = partial(
            super().set_initial_training_values, args, dataloader, *others, **named
        )
        if self._own_batches:
            return usual()
        if isinstance(dataloader, TrainerStream):
            values = self._stream_epochs.initial_values(dataloader, usual)
            if self._saved and self._saved["loader"]:
                dataloader.load_state_dict(self._saved["loader"])
            self._begin_run(dataloader, values[0])
            return values
        epochs, epoch_steps, rows, samples, batch_size, _, max_steps = usual()

        # Trainer reports speed from a batch size that packing replaces.
        if args.max_steps > 0:
            samples = rows * max_steps // epoch_steps
        if not isinstance(batch_size, bool):  # before transformers 5, something else was here
            batch_size = round(rows / epoch_steps)

        step = self._saved["global_step"] if self._saved else 0
        dataloader.start_at(step // epoch_steps, self._saved and self._saved["loader"])
        # How far global_step is ahead of a run that had today's settings all along.
        lead = step + dataloader.steps_left - (dataloader.epoch + 1) * epoch_steps
        if args.max_steps > 0:
            epochs = math.ceil((max_steps - lead) / epoch_steps)
        else:
            max_steps += lead
        self._begin_run(dataloader, epochs)
        to_spare = max_steps // epoch_steps + 3 if step < max_steps else 0
        return to_spare, epoch_steps, rows, samples, batch_size, len(dataloader), max_steps

    def _begin_run(self, loader: TrainerLoader | TrainerStream, epochs: int) -> None:
        self._run = LoaderRun(loader, epochs, self.args.ignore_data_skip)
        self.args.ignore_data_skip = True  # until training begins

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._run and isinstance(self._run.loader, TrainerStream):
            logs.pop("train_samples_per_second", None)  # which is from a batch size
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        step = self.state.global_step
        is_checkpoint = output_dir and Path(output_dir).name == f"{PREFIX_CHECKPOINT_DIR}-{step}"
        if self._run and output_dir and is_checkpoint and self.args.should_save:
            self._run.save(Path(output_dir), step)
        super().save_model(output_dir, *args, **kwargs)


class _Callback(TrainerCallback):
    """Does what must wait for the wrapped model, and sees that Trainer called the overrides."""

    def __init__(self, trainer: PackedTrainer) -> None:
        self.trainer = trainer

    @property
    def run(self) -> LoaderRun | None:
        """The run on the loader's batches, or None if Trainer's own are used."""
        if self.trainer._run is None and not self.trainer._own_batches:
            raise _not_called("set_initial_training_values")
        return self.trainer._run

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if run := self.run:
            args.ignore_data_skip, state.num_train_epochs = run.ignore_data_skip, run.epochs
            with self.trainer.accelerator.autocast():
                run.loader.check(self.trainer.model_wrapped)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.run:
            trainer, (seen, seen_by_sft) = self.trainer, self.trainer._tokens_before_step
            if args.include_num_input_tokens_seen not in ("no", False):
                state.num_input_tokens_seen = seen + trainer._tokens_in_step
            trainer._set_sft_tokens(seen_by_sft + trainer._tokens_in_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if run := self.run:
            if run.before_step is None:
                raise _not_called("get_batch_samples")
            state.epoch = run.loader.epochs_done

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (run := self.run) and args.should_save and run.saved_step != state.global_step:
            raise _not_called("save_model")


def _not_called(method: str) -> RuntimeError:
    return RuntimeError(
        f"Trainer did not call PackedTrainer's {method}, which training depends on\n"
        "hint: have an override of it call super(), or upgrade lockstep-torch"
    )


@contextlib.contextmanager
def _hinting_at_packing_kwargs() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        if re.search(
            r"\nhint: .*\b(too_long|layout|max_length|\w*columns|divide_groups|divided|stateful)\b",
            str(error),
        ):
            error.args = (f"{error}\nhint: PackedTrainer takes such arguments in packing_kwargs",)
        raise
