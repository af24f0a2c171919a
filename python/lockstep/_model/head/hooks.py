"""Makes a model's head return lazy logits, and see only some tokens, during one call.

The head runs its own forward method, inside the hooks of any wrapper. Its input is marked, so that
the linear layers which map that input to the vocabulary can be caught, wherever they are inside the
head. FSDP and ZeRO-3 therefore see one ordinary call of the head, however many tiles follow.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lockstep._model.call_state import CallState, install_once
from lockstep._model.compiling import not_compiled
from lockstep._model.head.logits import LazyLogits, computing_dtype
from lockstep._model.head.usage import Usage
from lockstep._upstream.sharding import gathers_weights, let_subclasses_override_linear
from lockstep._upstream.torch.autograd import is_in_func_transform
from lockstep._upstream.torch.subclasses import replace_instances, without_subclass_overrides
from lockstep._upstream.transformers_loading import is_transformers_model

# Fewer logits than this are simply computed, since recording them would take longer than it saves.
# The number for a CPU was tuned on one core, with a vocabulary of 4,096 and 256 features.
_FEWEST_ON_CPU, _FEWEST_ON_DEVICE = 2**19, 2**25
# With fewer tokens than this for each of the head's input features, a copy of the head's weight and
# a float32 gradient take more memory than the logits, their softmax and their gradient.
_FEWEST_TOKENS_FOR_COPY = 0.5


@dataclass
class Selection:
    """The only tokens for which one call needs logits.

    The model's ``logits_to_keep`` could not express this. It chooses the same columns of every row,
    and not all models have it.

    Attributes:
        indices: The index of each chosen token in the flattened ``input_ids``.
        width: The number of tokens in each row of ``input_ids``.
        reached_head: Whether the head was given only the chosen tokens.
    """

    indices: Tensor
    width: int
    reached_head: bool = False

    def pick(self, values: Tensor) -> Tensor:
        own = values[:, -self.width :]  # Prompt tuning adds tokens at the start of each row.
        return own.flatten(0, 1).index_select(0, self.indices.to(values.device))


class _Call(NamedTuple):
    """One call of a model whose head is to return lazy logits.

    Attributes:
        selection: The tokens whose logits Lockstep scores as soon as the model returns. If this is
            None, all logits go to the user, who may read them at any later time.
    """

    head: nn.Module
    selection: Selection | None


_calls = CallState[_Call]()


def selecting(model: nn.Module, selection: Selection) -> AbstractContextManager[None]:
    """Within a block, give a model's head only some tokens, whose logits nobody else may read."""
    head = _hooked_head(model)
    return nullcontext() if head is None else _calls.holding(_Call(head, selection))


def allow_lazy_calls(model: nn.Module) -> RemovableHandle:
    """Prepare a model for ``begin_lazy_call``. Return the hook that ends each such call."""
    _hooked_head(model)
    return model.register_forward_hook(_after_model, always_call=True)


def begin_lazy_call(model: nn.Module) -> None:
    """From a hook before a model, have the head return lazy logits until the call ends."""
    head, call = _hooked_head(model), _calls.get()
    if head is not None and (call is None or call.head is not head):
        _calls.put(_Call(head, None))


def _hooked_head(model: nn.Module) -> nn.Module | None:
    """Return a model's output layer with the hooks on it, or None if the model names none."""
    core: Any = next(filter(is_transformers_model, model.modules()), None)
    head = core.get_output_embeddings() if core and core.can_generate() else None
    if not isinstance(head, nn.Module):
        return None
    install_once(head, _before_head, before=True)
    install_once(head, _after_head, before=False)
    return head


# torch.compile traces these three hooks, so they add no graph break to an ordinary call.


def _before_head(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return _mark_states(head, args) if _calls.in_use else None


def _after_head(head: nn.Module, args: Any, output: Any) -> Any:
    return _unmark(output) if _calls.in_use else None


def _after_model(model: nn.Module, args: Any, output: Any) -> None:
    if _calls.in_use:
        _end_call()


@not_compiled
def _end_call() -> None:
    if (call := _calls.get()) and call.selection is None:
        _calls.take()


@not_compiled
def _mark_states(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if (call := _calls.get()) is None or call.head is not head or not args:
        return None
    states = args[0]
    if call.selection:
        states, call.selection.reached_head = call.selection.pick(states)[None], True
    elif torch.is_grad_enabled() and Usage.of(head).needs_whole_logits:
        return None
    if type(states) is Tensor and not states.is_meta and not is_in_func_transform():
        let_subclasses_override_linear()
        states = states.as_subclass(_MarkedStates)
    return states, *args[1:]


@not_compiled
def _unmark(output: Any) -> Any:
    return replace_instances(_MarkedStates, _ordinary, output)


class _MarkedStates(Tensor):
    """A head's input, or anything that the head has computed from its input."""

    @classmethod
    @not_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.linear:
            args, kwargs = replace_instances(_MarkedStates, _ordinary, (args, kwargs or {}))
            return _linear(*args, **kwargs)
        if not all(issubclass(cls, kind) for kind in types):  # Another subclass must handle this.
            args, kwargs = replace_instances(_MarkedStates, _ordinary, (args, kwargs or {}))
            return func(*args, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a linear layer to states that were marked."""
    if (logits := _lazy_linear(input, weight, bias)) is not None:
        return logits
    output = nn.functional.linear(input, weight, bias)
    # A narrow output may still lead to logits, as that of a LoRA's first layer does.
    is_narrow = type(output) is Tensor and output.shape[-1] <= input.shape[-1]
    return output.as_subclass(_MarkedStates) if is_narrow else output


def _lazy_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Return a linear layer's output as lazy logits, or None if it should be computed now."""
    call, operands = _calls.get(), [each for each in (input, weight, bias) if each is not None]
    if call is None or any(type(each) not in (Tensor, nn.Parameter) for each in operands):
        return None
    kinds = {(computing_dtype(each), each.device) for each in operands}
    if len(kinds) > 1 or input.ndim < 2 or weight.shape[1:] != input.shape[-1:]:
        return None
    (vocabulary, features), tokens = weight.shape, input.shape[:-1].numel()
    fewest = _FEWEST_ON_CPU if input.is_cpu else _FEWEST_ON_DEVICE
    if vocabulary <= features or tokens * vocabulary < fewest:
        return None
    copies = call.selection is None or gathers_weights(call.head)
    if copies and tokens < _FEWEST_TOKENS_FOR_COPY * features:
        return None
    return LazyLogits.of_linear(input, weight, bias, Usage.of(call.head), copies)


def _ordinary(states: _MarkedStates) -> Tensor:
    with without_subclass_overrides():
        return states.as_subclass(Tensor)
