"""Builds an offloaded optimizer from a trainer's arguments, and checks one that the user gave."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lockstep import OffloadedOptimizer, offload_optimizer
from lockstep._errors import InputError
from lockstep._upstream.attributes import temporarily

# With one of these among its arguments, an optimizer takes more than groups of parameters.
_OTHER_PARAMETERS = {"model", "optimizer_dict"}


@contextlib.contextmanager
def creating_offloaded(trainer: Any) -> Iterator[None]:
    """Have Trainer's ``create_optimizer`` give its groups and options to ``offload_optimizer``."""
    given, args = trainer.optimizer_cls_and_kwargs, trainer.args
    kind, options = given or trainer.get_optimizer_cls_and_kwargs(args, trainer.model)
    name = getattr(args.optim, "value", args.optim)
    argument = "optimizer_cls_and_kwargs" if given else f"optim={name!r}"

    def refusal(reason: str) -> InputError:
        return InputError(
            f"{argument} cannot train an offloaded model ({reason})",
            "use an element-wise optimizer, such as adamw_torch, sgd, rmsprop or adagrad",
        )

    class Offloading(Optimizer):
        """Trainer builds the groups of parameters only for a subclass of ``Optimizer``."""

        def __new__(cls, groups: Any, **options: Any) -> Any:
            try:
                return offload_optimizer(kind, groups, **options)
            except (TypeError, ValueError) as error:
                raise refusal(str(error).partition("\n")[0]) from error

    if _OTHER_PARAMETERS & options.keys() or hasattr(kind, "train"):
        raise refusal("it changes the weights outside its step")
    with temporarily(trainer, optimizer_cls_and_kwargs=(Offloading, options)):
        yield


def offloaded_optimizer(optimizer: Any, model: nn.Module) -> OffloadedOptimizer:
    """Return the optimizer inside any wrappers, or raise if it cannot train the model."""
    while not isinstance(optimizer, OffloadedOptimizer):
        if not hasattr(optimizer, "optimizer"):
            raise InputError(
                f"the {type(optimizer).__name__} from optimizers or create_optimizer cannot train "
                "an offloaded model",
                "build it with lockstep.offload_optimizer, or pass optimizer_cls_and_kwargs",
            )
        optimizer = optimizer.optimizer
    trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in model.named_parameters():
        # Trainer would count such a gradient in the norm that it clips, and the optimizer cannot.
        if parameter.requires_grad and id(parameter) not in trained:
            raise InputError(
                f"{name} requires a gradient, but is not in the optimizer",
                "add it to the optimizer, or freeze it with requires_grad_(False)",
            )
    return optimizer
