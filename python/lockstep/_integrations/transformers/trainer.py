"""PackedTrainer, which overrides Trainer's methods and leaves the work to the other modules."""

import contextlib
import itertools
import logging
import math
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset
from transformers import TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, seed_worker

from lockstep import PackedCollator
from lockstep._errors import HintedError, InputError
from lockstep._integrations.steps import overrides
from lockstep._integrations.steps.own_batches import divides_sequences
from lockstep._integrations.steps.run import PackedRun
from lockstep._integrations.steps.trainer import PackedStepTrainer
from lockstep._integrations.transformers import checkpoints, collators
from lockstep._integrations.transformers.choice import BatchChoice
from lockstep._integrations.transformers.choosing import choose_batches
from lockstep._integrations.transformers.loaders import TrainerLoader, TrainerStream
from lockstep._integrations.transformers.run import LoaderRun, RunCallback
from lockstep._integrations.transformers.stream_schedule import StreamSchedule
from lockstep._integrations.transformers.subclasses import support_for
from lockstep._integrations.transformers.weighting import run_weighted
from lockstep._model.check.conditions import is_checking
from lockstep._upstream import trainer as upstream
from lockstep._upstream.attributes import temporarily

# The loader's arguments that a user sets on the trainer or in its args, and not in packing_kwargs.
_SET_ELSEWHERE = {"max_tokens", "check_isolation", "model", "collate_fn", "num_replicas"}
_SET_ELSEWHERE |= {"gradient_accumulation_steps", "seed", "drop_last", "num_workers"}

log = logging.getLogger("lockstep")


class PackedTrainer(PackedStepTrainer):
    """A ``transformers.Trainer`` that trains on packed batches.

    Without ``max_tokens``, the steps are Trainer's own. They hold the same samples and give the
    same update, but the model skips padding and computes common prefixes once. The size of a batch
    and the layers to recompute are chosen to suit the device's memory.

    With ``max_tokens``, a ``PackedLoader`` decides the batches and the steps. Each batch holds up
    to ``max_tokens`` tokens, and the loss of a step is the mean over all of its labels. A custom
    loss gets such batches only if a check shows that it gives the same gradient on them.

    In both cases, whatever cannot be packed exactly runs on Trainer's own micro-batches with
    ``pack_model``, and the trainer logs why. To combine this class with a subclass of Trainer, list
    this class first::

        class MyPackedTrainer(lockstep.PackedTrainer, MyTrainer):
            pass

    A subclass that overrides ``compute_loss`` or ``training_step`` counts as a custom loss. If its
    overrides leave the loss as it is, list the subclass in the class attribute
    ``plain_loss_classes``, and it gets packed steps. That has no effect with ``max_tokens``.

    Args:
        *args: The arguments of ``Trainer``, or of the subclass.
        max_tokens: The most tokens in one batch. It replaces ``per_device_train_batch_size``.
        memory: Without ``max_tokens``, the most memory that training may use, such as "40GiB".
        packing_kwargs: Further arguments of ``PackedLoader``, such as ``too_long``. Without
            ``max_tokens`` they are arguments of ``pack_step``.
        check_isolation: Whether to check before training that the model keeps packed samples
            apart, and that a custom loss means the same on packed batches.
        **kwargs: The arguments of ``Trainer``, or of the subclass.

    Raises:
        ValueError: If a setting cannot work with ``max_tokens``. Those are ``memory``, several GPUs
            in one process, Trainer's context or sequence parallelism, and ``auto_find_batch_size``.
            Label smoothing and NEFTune cannot be combined with ``share_prefixes`` or
            ``context_parallel``, and a custom loss cannot be combined with ``context_parallel``.
    """

    plain_loss_classes: Collection[type] = ()

    def __init__(
        self,
        *args: Any,
        max_tokens: int | None = None,
        memory: int | str | None = None,
        packing_kwargs: Mapping[str, Any] | None = None,
        check_isolation: bool = True,
        **kwargs: Any,
    ) -> None:
        packing_kwargs = {"check_isolation": check_isolation, **(packing_kwargs or {})}
        self.max_tokens, self.packing_kwargs = max_tokens, packing_kwargs
        self._support = support_for(self)
        self._run: LoaderRun | None = None
        self._start = checkpoints.START
        self._loss_class = self._support.loss
        if max_tokens is None:
            plain = (base for listed in self.plain_loss_classes for base in listed.__mro__)
            self._known_loss.classes = (*self._known_loss.classes, *plain)
            super().__init__(*args, **kwargs)
            self._set_up_steps(None, memory, packing_kwargs)
            return
        if memory is not None:
            raise InputError("max_tokens decides the memory of a batch", "pass only one of them")

        known = self._known_loss.classes
        loss = self._known_loss.replacement(kwargs.get("compute_loss_func"))
        with self._support.constructing(bool(loss or overrides.custom_batching(self, known))):
            super().__init__(*args, **kwargs)
        if self._support.tokenizes_in_collator():
            self.max_tokens = None
            self._set_up_steps(max_tokens, None, packing_kwargs)
            if self.is_world_process_zero():
                log.warning(
                    "lockstep: the steps are the trainer's own, and max_tokens only limits their "
                    "packed batches, since a row with images has no length before it is collated"
                )
            return
        self._set_up_steps()
        self._refuse_inexact_settings()
        self._neftune_alpha = self.args.neftune_noise_alpha
        self._stream_schedule = StreamSchedule(self)
        self.add_callback(RunCallback(self))
        self.add_callback(self._stream_schedule)
        given_collator = args[2] if len(args) > 2 else kwargs.get("data_collator")
        if not given_collator:
            self.data_collator = collators.default_collator(self, bool(self._custom_loss))

    def _choose_run(self) -> PackedRun | None:
        return super()._choose_run() if self.max_tokens is None else None

    @cached_property
    def _choice(self) -> BatchChoice:
        """Which batches to train on. All ranks must first read this together."""
        return choose_batches(self, None, super().get_batch_samples)

    @property
    def _num_replicas(self) -> int:
        return int(self.args.world_size // self.get_tp_size())

    @cached_property
    def _data_parallel_group(self) -> Any:
        """The ranks that get different batches, or None if all ranks do.

        Tensor-parallel peers need the same batches, and they are neighbouring ranks.
        """
        peers, world_size = self.get_tp_size(), self.args.world_size
        if peers == 1:
            return None
        groups = [list(range(first, world_size, peers)) for first in range(peers)]
        return dist.new_subgroups_by_enumeration(groups)[0]

    def _refuse_inexact_settings(self) -> None:
        if self.args.n_gpu > 1:
            raise InputError(
                "nn.DataParallel cannot split a packed batch",
                "launch one process for each GPU, with lockstep run or torchrun",
            )
        if divides_sequences(self):
            raise InputError(
                "PackedTrainer cannot keep samples apart under context or sequence parallelism",
                "turn it off, and pass packing_kwargs={'context_parallel': True}",
            )
        settings = "label_smoothing_factor", "neftune_noise_alpha"
        need_whole_samples = [name for name in settings if getattr(self.args, name)]
        # With a custom loss, pack_model shares the prefixes, and the loss sees whole samples.
        conflicts = {
            "context_parallel": [*filter(None, [self._custom_loss]), *need_whole_samples],
            "share_prefixes": need_whole_samples,
        }
        for option, names in conflicts.items():
            if names and self.packing_kwargs.get(option):
                raise InputError(
                    f"{names[0]} needs each sample's tokens side by side, which {option} ends",
                    "leave one of them out",
                )
        if self.args.auto_find_batch_size:
            raise InputError(
                "auto_find_batch_size cannot shrink a packed batch",
                "turn it off and lower max_tokens",
            )

    def get_train_dataloader(self) -> Any:
        """Return the training loader. All ranks must call this together.

        Returns:
            A ``PackedLoader``, or Trainer's own loader if the trainer has chosen Trainer's own
            micro-batches.

        Raises:
            ValueError: If there is no ``train_dataset``, or its rows cannot be packed.
        """
        if self._choice.own_batches:
            with self._keeping_loss_masks():
                return super().get_train_dataloader()
        loader = self._choice.take_loader(self.model)
        return self._new_loader() if loader is None else loader

    def _new_loader(self) -> TrainerLoader | TrainerStream:
        dataset = self.train_dataset
        if dataset is None:
            raise InputError("training needs a train_dataset")
        try:
            with self.accelerator.autocast():  # The check must run the same kernels as training.
                if isinstance(dataset, IterableDataset):
                    return TrainerStream(dataset, self.max_tokens, **self._loader_arguments())
                dataset = collators.with_padding_masked(dataset, self.data_collator)
                return TrainerLoader(dataset, self.max_tokens, **self._loader_arguments())
        except HintedError as error:
            if names := sorted(error.options - _SET_ELSEWHERE):
                hint = f"{error.hint}; PackedTrainer takes {' and '.join(names)} in packing_kwargs"
                raise error.with_hint(hint).with_traceback(error.__traceback__) from error.__cause__
            raise

    def _loader_arguments(self) -> dict[str, Any]:
        args, workers = self.args, self.args.dataloader_num_workers
        arguments = {
            "model": self.model,
            "device": args.device,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "shuffle": upstream.newer_argument(args, "train_sampling_strategy") != "sequential",
            "drop_last": args.dataloader_drop_last,
            "num_workers": workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": upstream.newer_argument(
                args, "dataloader_multiprocessing_context"
            ),
            "worker_init_fn": partial(seed_worker, num_workers=workers, rank=args.process_index),
            "process_group": self._data_parallel_group,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
        }
        if not collators.only_pads(self.data_collator, self.model):
            arguments["collate_fn"] = collators.PerRowCollator(
                upstream.training_collator(self), upstream.model_input_columns(self)
            )
        arguments = self._support.loader_arguments(arguments | self.packing_kwargs)
        if arguments["gradient_accumulation_steps"] != args.gradient_accumulation_steps:
            raise InputError("set gradient_accumulation_steps in the TrainingArguments")
        return arguments

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Return Trainer's loader for evaluation, whose labels follow the rows' loss masks."""
        with self._keeping_loss_masks():
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Return Trainer's loader for prediction, whose labels follow the rows' loss masks."""
        with self._keeping_loss_masks():
            return super().get_test_dataloader(*args, **kwargs)

    def _keeping_loss_masks(self) -> contextlib.AbstractContextManager[None]:
        """Keep Trainer from removing columns such as ``loss_mask``, which PackedCollator reads."""
        removes = self.args.remove_unused_columns and type(self.data_collator) is not PackedCollator
        return temporarily(self.args, remove_unused_columns=removes)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Train as ``Trainer.train`` does.

        A run can be resumed with another number of ranks, ``max_tokens`` or accumulation. No
        sample is then lost or repeated.

        Args:
            resume_from_checkpoint: A checkpoint's directory, or True for the latest checkpoint in
                ``output_dir``.
            *args: Further arguments of ``Trainer.train``.
            **kwargs: Further arguments of ``Trainer.train``.

        Returns:
            Trainer's ``TrainOutput``.

        Raises:
            FileNotFoundError: If the checkpoint lacks the loader's state, as that of a plain
                ``Trainer`` does, and ``ignore_data_skip`` is not set.
        """
        self._recover_checkpoints()
        found = resume_from_checkpoint
        if found is True:
            found = get_last_checkpoint(self.args.output_dir)
        checkpoint = Path(str(found)) if found else None
        ignores_position = self.args.ignore_data_skip
        self._run, self._start = None, checkpoints.START
        if checkpoint and not ignores_position:  # The run must go on with the batches that it had.
            self._choice = choose_batches(self, checkpoint, super().get_batch_samples)
        if self._choice.own_batches:
            return super().train(resume_from_checkpoint, *args, **kwargs)

        if checkpoint:
            self._start = checkpoints.load_position(checkpoint, ignores_position)
        try:
            with upstream.without_neftune(self):  # training_step adds the noise instead.
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.args.ignore_data_skip = ignores_position
            self._end_run()

    def _end_run(self) -> None:
        if self._run and isinstance(self._run.loader, TrainerLoader):
            self._run.loader.end_run()

    def set_initial_training_values(
        self, args: TrainingArguments, dataloader: Any, *others: Any, **named: Any
    ) -> Any:
        """Move the loader to the run's starting position, and tell Trainer the run's length."""
        compute: Any = super().set_initial_training_values

        def usual_values() -> upstream.TrainingValues:
            return upstream.TrainingValues(*compute(args, dataloader, *others, **named))

        if self._choice.own_batches:
            return usual_values()
        if isinstance(dataloader, TrainerStream):
            values = self._stream_schedule.begin_run(dataloader, usual_values)
            epochs = values.epochs
            if self._start.loader_state:
                dataloader.load_state_dict(self._start.loader_state)
        else:
            values, epochs = dataloader.begin_run(self._start, usual := usual_values(), args)
            self._compare_with_recipe(usual)
        self._run = LoaderRun(self, dataloader, epochs)
        # Trainer must skip no batches. RunCallback restores the user's value when training begins.
        self.args.ignore_data_skip = True
        return values

    def _compare_with_recipe(self, usual: upstream.TrainingValues) -> None:
        """Say how the loader's steps differ from those that the arguments would give in Trainer."""
        args = self.args
        recipe = args.train_batch_size * args.gradient_accumulation_steps * self._num_replicas
        if self.is_world_process_zero():
            log.warning(
                f"lockstep: with max_tokens={self.max_tokens:,}, a step has about "
                f"{usual.rows / usual.steps_per_epoch:,.0f} samples where Trainer's has "
                f"{recipe:,}, so an epoch has {usual.steps_per_epoch:,} in place of "
                f"{math.ceil(usual.rows / recipe):,} steps; leave it out to keep Trainer's steps"
            )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """Return this rank's batches for the next step, and the step's labels on all ranks."""
        if self._choice.own_batches:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        self._pending_inputs = []  # A callback may have stopped a step before its last batch.
        if self._run:
            self._run.note_position()
        batches = list(itertools.islice(epoch_iterator, num_batches))
        if not batches:
            # Trainer would otherwise go on asking for as many steps as it expected.
            self.control.should_epoch_stop = True
            return [], None
        if self._run:
            self._run.count_tokens(batches)
        return batches, batches[0]["num_items_in_batch"]

    def training_step(
        self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Any:
        """Run the forward and backward passes of one batch.

        The loss of one of the loader's batches is weighted by its share of the step's labels.

        Args:
            model: The model, with any wrapper such as DDP.
            inputs: A batch of the training loader.
            num_items_in_batch: The labels in the step. The loader's batches carry their own count.

        Returns:
            The weighted loss, detached.
        """
        if self.max_tokens is None:
            return super().training_step(model, inputs, num_items_in_batch)
        self._known_loss.prepare_model()
        training_step = super(PackedStepTrainer, self).training_step
        if own_batches := self._choice.own_batches:
            if not is_checking() and self._shares_loads():
                return super().training_step(model, inputs, num_items_in_batch)
            with own_batches(inputs):
                return training_step(model, inputs, num_items_in_batch)
        return run_weighted(self, model, inputs, training_step)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as Trainer does, but without ``train_samples_per_second`` for a stream.

        Trainer derives that figure from ``per_device_train_batch_size``, which does not apply.
        """
        if self._run and isinstance(self._run.loader, TrainerStream):
            logs.pop("train_samples_per_second", None)
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model as Trainer does. A checkpoint also gets the loader's state."""
        if self._run and output_dir and self.args.should_save:
            directory = Path(output_dir)
            if directory.name == f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}":
                self._run.save(directory)
        super().save_model(output_dir, *args, **kwargs)
