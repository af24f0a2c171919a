"""Makes a model's head return lazy logits, and see only some tokens, during one call.

The head runs its own forward method, inside the hooks of any wrapper. Its input is marked, so that
the linear layers which map that input to the vocabulary can be caught, wherever they are inside the
head. FSDP and ZeRO-3 therefore see one ordinary call of the head, however many tiles follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lockstep._model.call_state import CallState, install_once
from lockstep._model.compiling import not_compiled
from lockstep._model.head.logits import LazyLogits, computing_dtype
from lockstep._upstream.sharding import gathers_weights, let_subclasses_override_linear
from lockstep._upstream.torch.autograd import is_in_func_transform
from lockstep._upstream.torch.subclasses import replace_instances, without_subclass_overrides

# Fewer logits than this are simply computed, since recording them would take longer than it saves.
# The number for a CPU was tuned on one core, with a vocabulary of 4,096 and 256 features.
_FEWEST_ON_CPU, _FEWEST_ON_DEVICE = 2**19, 2**25


@dataclass
class Selection:
    """The only tokens for which one call needs logits.

    The model's ``logits_to_keep`` could not express this. It chooses the same columns of every row,
    and not all models have it.

    Attributes:
        head: The model's output layer, if the model names one.
        indices: The index of each chosen token in the flattened ``input_ids``.
        width: The number of tokens in each row of ``input_ids``.
        reached_head: Whether the head was given only the chosen tokens.
    """

    head: nn.Module | None
    indices: Tensor
    width: int
    reached_head: bool = False

    def pick(self, values: Tensor) -> Tensor:
        own = values[:, -self.width :]  # Prompt tuning adds tokens at the start of each row.
        return own.flatten(0, 1).index_select(0, self.indices.to(values.device))


# The tokens of a call whose logits Lockstep scores at once, and which nobody else reads.
selected = CallState[Selection]()
# The head of a call whose logits go to the user, who may read them at any later time.
deferred = CallState[nn.Module]()


def hooked_head(core: Any) -> nn.Module | None:
    """Return the output layer of a transformers model, with the hooks on it, if it names one."""
    head = core.get_output_embeddings() if core else None
    if not isinstance(head, nn.Module):
        return None
    install_once(head, _before_head, before=True)
    install_once(head, _after_head, before=False)
    return head


# torch.compile traces these two hooks, so they add no graph break to an ordinary call.


def _before_head(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return _mark_states(head, args) if selected.in_use or deferred.in_use else None


def _after_head(head: nn.Module, args: Any, output: Any) -> Any:
    return _unmark(output) if selected.in_use or deferred.in_use else None


@not_compiled
def _mark_states(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not args:
        return None
    states, selection = args[0], selected.get()
    if selection and selection.head is head:
        states, selection.reached_head = selection.pick(states)[None], True
        copies = gathers_weights(head)
    elif deferred.get() is head:
        copies = True
    else:
        return None
    if type(states) is Tensor and not states.is_meta and not is_in_func_transform():
        let_subclasses_override_linear()
        states = states.as_subclass(_CopiedStates if copies else _MarkedStates)
    return states, *args[1:]


@not_compiled
def _unmark(output: Any) -> Any:
    return replace_instances(_MarkedStates, _ordinary, output)


class _MarkedStates(Tensor):
    """A head's input, or anything that the head has computed from its input."""

    copies_operands = False

    @classmethod
    @not_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.linear:
            args, kwargs = replace_instances(_MarkedStates, _ordinary, (args, kwargs or {}))
            if (logits := cls._lazy_linear(*args, **kwargs)) is not None:
                return logits
            return func(*args, **kwargs).as_subclass(cls)
        if not all(issubclass(cls, kind) for kind in types):  # Another subclass must handle this.
            args, kwargs = replace_instances(_MarkedStates, _ordinary, (args, kwargs or {}))
            return func(*args, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]

    @classmethod
    def _lazy_linear(
        cls, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor | None:
        """Return a linear layer's output as lazy logits, or None if it should be computed now."""
        operands = [each for each in (input, weight, bias) if each is not None]
        if any(type(each) not in (Tensor, nn.Parameter) for each in operands):
            return None
        kinds = {(computing_dtype(each), each.device) for each in operands}
        if len(kinds) > 1 or input.ndim < 2 or weight.shape[1:] != input.shape[-1:]:
            return None
        (vocabulary, features), tokens = weight.shape, input.shape[:-1].numel()
        fewest = _FEWEST_ON_CPU if input.is_cpu else _FEWEST_ON_DEVICE
        if vocabulary <= features or tokens * vocabulary < fewest:
            return None
        # A loss and its gradient hold about four copies of the logits.
        if cls.copies_operands and 4 * tokens < features:
            return None
        return LazyLogits.of_linear(input, weight, bias, cls.copies_operands)


class _CopiedStates(_MarkedStates):
    """Marked states of a head whose weights may have changed by the time its logits are read."""

    copies_operands = True


def _ordinary(states: _MarkedStates) -> Tensor:
    with without_subclass_overrides():
        return states.as_subclass(Tensor)
