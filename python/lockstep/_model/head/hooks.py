"""Makes a model's head return lazy logits, and see only some tokens, during one call.

The head runs its own forward method, inside the hooks of any wrapper. Its input is marked, so that
the linear layers which map that input to the vocabulary can be caught, wherever they are inside the
head. FSDP and ZeRO-3 therefore see one ordinary call of the head, however many tiles follow.

A quantized or tensor-parallel head has no such layer. If Lockstep itself scores the logits, that
head is given one token in the model's call, and is later called once for each tile.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from lockstep._model.call_state import CallState, install_once
from lockstep._model.compiling import not_compiled
from lockstep._model.head.logits import LazyLogits
from lockstep._model.head.sources import ConstantWeight, HeadCall, Product, computing_dtype
from lockstep._model.head.tiles import fewest_tokens_in_tile
from lockstep._model.head.usage import Usage
from lockstep._upstream.sharding import gathers_weights, let_subclasses_override_linear
from lockstep._upstream.torch.autograd import is_in_func_transform, leaves_of
from lockstep._upstream.torch.modules import forward_hooks, forward_pre_hooks
from lockstep._upstream.torch.subclasses import replace_instances, without_subclass_overrides
from lockstep._upstream.transformers_loading import is_transformers_model

# Fewer logits than this are simply computed, since recording them would take longer than it saves.
# The number for a CPU was tuned on one core, with a vocabulary of 4,096 and 256 features.
_FEWEST_ON_CPU, _FEWEST_ON_DEVICE = 2**20, 2**25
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


@dataclass
class _Call:
    """One call of a model whose head is to return lazy logits.

    Attributes:
        selection: The tokens whose logits Lockstep scores as soon as the model returns. If this is
            None, all logits go to the user, who may read them at any later time.
        withheld: The states that the running call of the head was not given, if it got one token.
    """

    head: nn.Module
    selection: Selection | None
    withheld: Tensor | None = None


_calls = CallState[_Call | None]()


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
    install_once(head, _first_before_head, before=True, prepend=True)
    install_once(head, _before_head, before=True)
    install_once(head, _after_head, before=False)
    return head


# torch.compile traces these four hooks, so they add no graph break to an ordinary call.


def _first_before_head(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return _select_states(head, args) if _calls.in_use else None


def _before_head(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return _mark_states(head, args) if _calls.in_use else None


def _after_head(head: nn.Module, args: Any, output: Any) -> Any:
    return _finish_head(head, output) if _calls.in_use else None


def _after_model(model: nn.Module, args: Any, output: Any) -> None:
    if _calls.in_use:
        _end_call()


@not_compiled
def _end_call() -> None:
    if (call := _calls.get()) and call.selection is None:
        _calls.take()


@not_compiled
def _select_states(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if (call := _calls.get()) is None or call.head is not head or not (call.selection and args):
        return None
    states, call.selection.reached_head = call.selection.pick(args[0])[None], True
    if len(args) == 1 and _is_called_by_tile(head, states):
        states, call.withheld = states[:, :1].detach(), states
    return states, *args[1:]


def _is_called_by_tile(head: nn.Module, states: Tensor) -> bool:
    """Report whether a head has no layer that can be caught, and may be called once for a tile."""
    is_ordinary = [_is_ordinary(p) for p in head.parameters()]
    if (is_ordinary and all(is_ordinary)) or gathers_weights(head):
        return False
    # Any hook outside Lockstep's would be applied twice: to the lazy logits, and to each tile.
    is_outermost = forward_pre_hooks(head)[0] is _first_before_head
    is_outermost &= forward_hooks(head)[-1] is _after_head
    is_long = states.shape[1] > fewest_tokens_in_tile(states.device)
    return is_outermost and is_long and _may_be_lazy(states)


def _is_ordinary(operand: Tensor) -> bool:
    """Report whether a tensor can be multiplied tile by tile with the usual operators."""
    is_known = type(operand) in (Tensor, nn.Parameter) or isinstance(operand, ConstantWeight)
    return is_known and operand.is_floating_point()


def _may_be_lazy(states: Tensor) -> bool:
    return type(states) is Tensor and not states.is_meta and not is_in_func_transform()


@not_compiled
def _mark_states(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if (call := _calls.get()) is None or call.head is not head or call.withheld is not None:
        return None
    is_wasted = not call.selection and torch.is_grad_enabled() and Usage.of(head).needs_whole_logits
    if is_wasted or not (args and _may_be_lazy(args[0])):
        return None
    let_subclasses_override_linear()
    return args[0].as_subclass(_MarkedStates), *args[1:]


@not_compiled
def _finish_head(head: nn.Module, output: Any) -> Any:
    if (call := _calls.get()) is None or call.head is not head or call.withheld is None:
        return replace_instances(_MarkedStates, _ordinary, output)
    states, device = call.withheld, call.withheld.device.type
    call.withheld = None
    casts, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)

    def call_head(rows: Tensor) -> Tensor:
        with _calls.holding(None), torch.autocast(device, dtype, casts, cache_enabled=False):
            logits: Tensor = head(rows[None])[0]
        return logits if type(logits) is Tensor else logits.clone()  # This awaits a collective.

    if isinstance(output, DTensor):  # The logits are themselves sharded across ranks.
        return call_head(states[0])[None]
    operands = [states, *leaves_of(output)]  # The token that the head was given is detached.
    source = HeadCall(operands, Usage.of(head), call_head, output)
    return LazyLogits.of(source, operands, output.device)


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
    if call is None or not all(map(_is_ordinary, operands)):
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
    return LazyLogits.of(Product(operands, Usage.of(call.head), copies), operands, input.device)


def _ordinary(states: _MarkedStates) -> Tensor:
    with without_subclass_overrides():
        return states.as_subclass(Tensor)
