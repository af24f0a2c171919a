"""The base of Lockstep's trainers, which chooses how each step and each evaluation runs."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from lockstep import pack_step
from lockstep._errors import InputError
from lockstep._integrations.offloaded import OffloadingTrainer
from lockstep._integrations.steps import overrides
from lockstep._integrations.steps.calls import unpackable
from lockstep._integrations.steps.losses import KnownLoss
from lockstep._integrations.steps.obstacles import obstacle_for, obstacle_to_taking_turns
from lockstep._integrations.steps.own_batches import OwnBatches
from lockstep._integrations.steps.packer import Limits
from lockstep._integrations.steps.passes import Passes
from lockstep._integrations.steps.run import NotPackedError, PackedRun
from lockstep._planner import bytes_in
from lockstep._upstream import trainer as upstream
from lockstep._upstream.attributes import temporarily

Value = TypeVar("Value")

# The arguments of pack_step that the trainer decides. The others are left to the user.
_TRAINERS_ARGUMENTS = {"rows", "max_tokens", "model", "groups", "group_size", "fallback"}
_TRAINERS_ARGUMENTS |= {"columns", "ignore_columns", "device", "process_group", "device_mesh"}

log = logging.getLogger("lockstep")


class PackedStepTrainer(OffloadingTrainer):
    """Replaces Trainer's ``training_step``, and leaves the steps themselves as they are.

    A subclass lists TRL's trainer first and this class second, so that TRL's own ``training_step``
    still runs around this one. It names its loss in ``_loss_class``, and calls ``_set_up_steps``
    at the end of its constructor.
    """

    args: Any
    model: Any
    _loss_class: type[KnownLoss] = KnownLoss

    def _set_up_steps(
        self,
        max_tokens: int | None = None,
        memory: int | str | None = None,
        packing_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Prepare for packed steps. With ``max_tokens``, a setting against them is an error."""
        upstream.require_overridable_methods()
        allowed = inspect.signature(pack_step).parameters.keys() - _TRAINERS_ARGUMENTS
        if unknown := sorted((packing_kwargs or {}).keys() - allowed):
            raise TypeError(
                f"packing_kwargs cannot have {unknown[0]!r}\n"
                f"hint: with the trainer's own steps it takes {', '.join(sorted(allowed))}"
            )
        memory = None if memory is None else bytes_in("memory", memory)
        self._limits = Limits(max_tokens, memory, {**(packing_kwargs or {})})
        self._pending_inputs: list[dict[str, Any]] = []
        self._logged_warnings: set[str] = set()
        self._packed_run: PackedRun | None = None
        self._chosen_for: tuple[Any, Any] | None = None
        if max_tokens is not None and (obstacle := obstacle_for(self._known_loss)):
            raise unpackable("{} cannot honour {}, since {}".format(type(self).__name__, *obstacle))

    @cached_property
    def _known_loss(self) -> KnownLoss:
        """The loss of the library's trainer that this trainer inherits from."""
        return self._loss_class(self)

    @cached_property
    def _own_batches(self) -> OwnBatches:
        return OwnBatches(self, lambda: bool(self._custom_loss))

    @property
    def _custom_loss(self) -> str | None:
        """The name of the user's code that computes the loss, if there is any."""
        return self._known_loss.replacement(self.compute_loss_func)

    def _choose_run(self) -> PackedRun | None:
        """Return the packed run, or None if there is none. All ranks must call this together."""
        models = self.model, getattr(self, "ref_model", None)
        if models != self._chosen_for:  # A callback may replace a model.
            self._chosen_for, self._packed_run = models, None
            if obstacle := obstacle_for(self._known_loss):
                self._explain(f"the run uses {obstacle[0]}")
            elif self._custom_loss and self._limits.max_tokens is None:
                self._explain(f"{self._custom_loss} is a loss of your own")
            else:
                with self._falling_back(may_refuse=self.is_in_train):
                    self._packed_run = PackedRun(self._known_loss, self._limits)
        return self._packed_run

    @contextlib.contextmanager
    def _falling_back(self, may_refuse: bool) -> Iterator[None]:
        """Leave a block early if its samples cannot be packed, and log why.

        Args:
            may_refuse: Whether to raise an error instead, if the user has asked for ``max_tokens``.
        """
        try:
            yield
        except NotPackedError as error:
            if may_refuse and isinstance(error.cause, InputError) and self._limits.max_tokens:
                raise error.cause from None
            self._explain(error.cause.problem)

    def _explain(self, reason: str) -> None:
        self._warn_once(f"the trainer's own batches run over pack_model, since {reason}")

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings and self.is_world_process_zero():
            self._logged_warnings.add(message)
            log.warning("lockstep: %s", message)

    def _shares_loads(self) -> bool:
        """Report whether a step's micro-batches can share each load of an offloaded layer."""
        if not self._is_offloaded or self.args.gradient_accumulation_steps == 1:
            return False
        if reason := obstacle_to_taking_turns(self._known_loss):
            self._warn_once(f"each micro-batch loads the offloaded model, since {reason}")
        return not reason

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as ``Trainer.train`` does, and log how many tokens were saved.

        Args:
            *args: The arguments of ``Trainer.train``.
            **kwargs: The arguments of ``Trainer.train``.

        Returns:
            Trainer's ``TrainOutput``.
        """
        self._chosen_for = None  # The model may be wrapped or moved before it trains.
        self._own_batches.begin_run()
        output = super().train(*args, **kwargs)
        run = self._packed_run
        if run and run.savings.computed and self.is_world_process_zero():
            log.warning("lockstep: the run had %s", run.savings)
        return output

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """Return the next step's micro-batches, as Trainer does."""
        self._pending_inputs = []  # A callback may have stopped a step before its last micro-batch.
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Keep a micro-batch for later, and take the whole step when the last one arrives.

        Args:
            model: The model, with any wrapper such as DDP.
            inputs: One of the trainer's micro-batches.
            num_items_in_batch: Trainer's count of the step's labels.

        Returns:
            This rank's loss of the whole step for the last micro-batch, and 0 for the others.
        """
        self._known_loss.prepare_model()
        if (run := self._choose_run()) is None and not self._shares_loads():
            with self._own_batches.around_micro_batch(inputs):
                return super().training_step(model, inputs, num_items_in_batch)

        upstream.begin_training_step(self, model)
        total = torch.zeros((), device=self.args.device)
        if not (own_inputs := self._collect_step(inputs)):
            return total
        passes = Passes(
            self, model, num_items_in_batch, super().training_step, self._known_loss.around_passes
        )
        if run:
            with self._falling_back(may_refuse=True):
                return run.take_step(passes, own_inputs)
        if self._shares_loads() and not self._own_batches.must_watch_any(own_inputs):
            compute = partial(self.compute_loss, model, num_items_in_batch=num_items_in_batch)
            losses: list[Any] = [partial(compute, inputs) for inputs in own_inputs]
            with self._own_batches.packed(may_have_padding=False):
                total, scale = passes.run_together(losses, self._own_batches.groups(own_inputs))
            return total * scale
        for inputs in own_inputs:
            is_last = inputs is own_inputs[-1]
            with passes.marking_last(is_last), self._own_batches.around_micro_batch(inputs):
                total += passes.run_micro_batch(inputs, is_last)
        return total

    def _collect_step(self, inputs: Any) -> list[dict[str, Any]]:
        """Keep a micro-batch. Return all of the step's if this is the last, and otherwise none."""
        # GRPOTrainer may return one object twice, and a BatchEncoding changes device in place.
        self._pending_inputs.append({**upstream.prepare_inputs(self, inputs)})
        if not self.accelerator.sync_gradients:
            return []
        micro_batches, self._pending_inputs = self._pending_inputs, []
        return micro_batches

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Evaluate as Trainer does. The model's calls are packed if no one reads their logits.

        Args:
            dataloader: The loader of the evaluation's batches.
            description: The name of the evaluation in Trainer's log.
            prediction_loss_only: Whether only the loss is wanted.
            *args: Further arguments of ``Trainer.evaluation_loop``.
            **kwargs: Further arguments of ``Trainer.evaluation_loop``.

        Returns:
            Trainer's ``EvalLoopOutput``.
        """
        only_loss = prediction_loss_only
        only_loss = self.args.prediction_loss_only if only_loss is None else only_loss
        known = self._known_loss.classes
        is_custom = overrides.first_override(type(self).__mro__, ["prediction_step"], known)
        changes = {"prediction_step": partial(self._predict_packed, self.prediction_step)}
        with temporarily(self, **changes if only_loss and not is_custom else {}):
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, *args, **kwargs
            )

    def _predict_packed(
        self, prediction_step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run the trainer's ``prediction_step``, with the calls that its loss makes packed."""
        if self._custom_loss or not self._choose_run():
            with self._own_batches.packed():
                return prediction_step(*args, **kwargs)
        compute_loss = self.compute_loss

        def packed_loss(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            def compute(model: Any) -> Any:
                return compute_loss(model, {**inputs}, *args, **kwargs)

            return self._without_gradients(model, compute, compute)

        with temporarily(self, compute_loss=packed_loss):
            return prediction_step(*args, **kwargs)

    def _without_gradients(
        self,
        model: Any,
        compute: Callable[[Any], Value],
        compute_padded: Callable[[Any], Value],
    ) -> Value:
        """Return ``compute(model)`` with its calls packed. All ranks must call this together.

        If the calls cannot be packed, ``compute_padded`` runs on the real model instead.
        """
        if run := self._choose_run():
            with self._falling_back(may_refuse=False):
                return run.without_gradients(model, compute)
        with self._own_batches.packed():
            return compute_padded(model)
