"""What Lockstep knows about the loss of one of the libraries' trainers."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from lockstep._integrations.steps.calls import Role, unpackable
from lockstep._integrations.steps.heads import CrossEntropyHead, Head
from lockstep._integrations.steps.overrides import first_override
from lockstep._model.images.image import is_image_input
from lockstep._model.info import ModelInfo
from lockstep._upstream.trainer import LOSS_METHODS


class KnownLoss:
    """The loss of ``Trainer`` itself. A subclass describes the loss of another trainer.

    Attributes:
        classes: The subclasses of Trainer whose overrides are part of this loss.
        methods: The methods through which any other subclass changes the loss.
        is_supervised: Whether the loss is over the labels that a micro-batch comes with.
        compares_pairs: Whether a sample's gradient depends on the other sample of its pair.
        generates: Whether the samples are generated during the run.
    """

    classes: Collection[type] = ()
    methods: Collection[str] = LOSS_METHODS
    is_supervised = True
    compares_pairs = generates = False

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    @cached_property
    def is_linear(self) -> bool:
        """Whether the gradient for the log-probabilities is known before the model runs."""
        return self.is_supervised and not self.replacement(self.trainer.compute_loss_func)

    def replacement(self, loss_function: Any) -> str | None:
        """Return the name of the user's code that computes the loss, or None if there is none.

        Args:
            loss_function: The ``compute_loss_func`` of the trainer, whose constructor need not
                have run.
        """
        if loss_function is not None:
            return "compute_loss_func"
        if "compute_loss" in vars(self.trainer):
            return "compute_loss"
        return first_override(type(self.trainer).__mro__, self.methods, self.classes)

    def obstacle(self) -> tuple[str, str] | None:
        """Return a setting of this trainer that rules packed batches out, and the reason."""
        return None

    def new_head(self) -> Head:
        """Return the head that the loss calls. All ranks must call this together.

        Raises:
            InputError: If the model's head cannot be run on packed batches.
        """
        model = ModelInfo(self.trainer.model)
        if not (model.core and model.core.can_generate() and model.causal):
            raise unpackable(f"{model.name} is not a causal language model of transformers")
        return CrossEntropyHead(self.trainer)

    def without_images(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return what the loss needs of a micro-batch once its calls of the model are known.

        A known loss only hands images to the model. Without them, no rank is sent another's images,
        and a trainer that samples its completions does not run its processor again.
        """
        names = [name for name in inputs if name == "images" or is_image_input(name)]
        if not names or self.replacement(self.trainer.compute_loss_func):
            return inputs
        return {**inputs, **dict.fromkeys(names)}

    def prepare_model(self) -> None:
        """Prepare the trainer's model, as it is wrapped now, for the passes of a micro-batch."""

    def around_passes(self) -> AbstractContextManager[Any]:
        """Return the context that the trainer has around each forward and backward pass."""
        return contextlib.nullcontext()

    def silence(self, copied: Any) -> None:
        """Keep the loss of a shallow copy of the trainer from logging metrics."""

    def replacing_reference(
        self, trainer: Any, reference: Callable[..., Any]
    ) -> AbstractContextManager[None]:
        """Have the loss of the trainer, or of a copy, call a function as its reference model."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def model_for(self, role: Role, policy: Any, reference: Any) -> Iterator[Any]:
        """Yield the model that answers the calls of a role. ``reference`` may be None."""
        yield reference if role is Role.REFERENCE else policy
