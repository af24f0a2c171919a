"""PackedTrainer's extension points for a subclass of Trainer that another library defines.

A user combines the two as ``class MySFT(PackedTrainer, SFTTrainer)``. Any subclass works that way,
since its loss is checked like a custom loss. A subclass that Lockstep knows has a support class,
which spares that check and adapts what else the subclass does.
"""

import contextlib
import pkgutil
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

from lockstep import Targets
from lockstep._integrations.steps.losses import KnownLoss

# The support class for each known subclass, by the subclass's package and name. A support class is
# imported only for a trainer that inherits from that subclass.
_SUPPORT_CLASSES = {("trl", "SFTTrainer"): "lockstep._integrations.trl.sft_support:SFTSupport"}


class SubclassSupport:
    """What PackedTrainer asks about the class that it is combined with.

    The defaults here are right for Trainer itself, and for any subclass that is not known.

    Attributes:
        trainer: The trainer that this object belongs to.
        loss: The subclass's loss, which must be the mean over a batch's labels.
        counters: Attributes of the trainer that only count something for the logs, so that reading
            one while it is zero does not mean that the loss may change later.
    """

    loss: type[KnownLoss] = KnownLoss
    counters: Collection[str] = ()

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def constructing(self, may_use_own_batches: bool) -> AbstractContextManager[None]:
        """Return a context for the subclass's constructor to run in.

        Args:
            may_use_own_batches: Whether training may run on Trainer's own micro-batches.
        """
        return contextlib.nullcontext()

    def tokenizes_in_collator(self) -> bool:
        """Report whether the rows have no tokens yet, so that the loader cannot plan an epoch."""
        return False

    def loader_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments for ``PackedLoader``, with any that the subclass implies."""
        return arguments

    def inputs_for_targets(
        self, inputs: dict[str, Any], targets: Targets
    ) -> AbstractContextManager[dict[str, Any]]:
        """Return a context that yields the inputs for the loss of a batch of shared or cut samples.

        The labels of such a batch do not line up with its tokens, and ``targets`` pairs them.
        """
        return contextlib.nullcontext(inputs)

    def logged_tokens(self) -> int | None:
        """Return the subclass's count of the tokens trained on, or None if it keeps no count."""
        return None

    def set_logged_tokens(self, count: int) -> None:
        """Correct that count. This is called only if ``logged_tokens`` returns a number."""
        raise NotImplementedError


def support_for(trainer: Any) -> SubclassSupport:
    """Return the support for the classes that a trainer inherits from."""
    for base in type(trainer).__mro__:
        if name := _SUPPORT_CLASSES.get(package_and_name(base)):
            support: SubclassSupport = pkgutil.resolve_name(name)(trainer)
            return support
    return SubclassSupport(trainer)


def package_and_name(definition: Any) -> tuple[str, str]:
    """Identify a class or a function in a way that needs no import of its package."""
    return definition.__module__.partition(".")[0], definition.__name__
