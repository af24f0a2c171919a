"""The operators by which a compiled graph calls an opaque function, and differentiates the call.

The forward operator runs the function under autograd, on copies of its inputs. Besides the
function's output, it returns a handle of the autograd graph that was recorded. The compiler saves
that handle for the backward operator like any activation, or drops it and repeats the forward
operator if the layer is checkpointed. So the function is differentiated as it is without the
compiler, and needs no formula for its gradient.
"""

import ast
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.compiling import not_compiled
from lockstep._model.compiling.handles import handle_for, value_of
from lockstep._model.sandbox import separate_autograd
from lockstep._upstream.torch.autograd import leaves_of, retains_graph
from lockstep._upstream.torch.compiler import NOT_IN_CUDA_GRAPHS
from lockstep._upstream.torch.subclasses import autograd_restored, replace_instances

Function = Callable[..., Tensor]
Weights = Callable[[nn.Module], list[Tensor]]

_functions: dict[str, tuple[Function, Weights]] = {}
# The kinds of calls that are known to train no other weights than those that they declare.
_verified: set[tuple[type, str, int]] = set()
_parse = cache(ast.literal_eval)


def register(function: Function, weights: Weights) -> str:
    """Let the operators call a function, and return the name by which they find it."""
    name = f"{function.__module__}.{function.__qualname__}"
    _functions[name] = function, weights
    return name


@dataclass(frozen=True)
class _Recording:
    """The autograd graph of one call.

    Attributes:
        sources: The inputs and weights that get a gradient.
        output: The function's result.
        repeat: A function that computes the result again, or None if the compiled graph has only a
            copy of the result.
    """

    sources: list[Tensor]
    output: Tensor
    repeat: Callable[[], Tensor] | None


@not_compiled
def _call(
    is_random: bool,
    inputs: list[Tensor],
    module: Tensor,
    layout: Tensor,
    name: str,
    arguments: str,
    trained: list[int],
    casts: torch.dtype | None,
    shape: list[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Run a function, and return its output and the handle of its recording.

    Args:
        inputs: The tensors among the arguments, followed by the module's weights that are trained.
        arguments: The positional and keyword arguments as text, with ``...`` for each tensor.
        trained: For each input, 1 if it needs a gradient and otherwise 0.
        casts: The dtype of the traced code's autocast. A compiled graph itself runs without any.
    """
    (function, weights_of), layer, row = _functions[name], _object(module)(), _object(layout)
    weights, device = weights_of(layer) if any(trained) else [], inputs[0].device.type
    count = len(inputs) - len(weights)
    if [each.data_ptr() for each in inputs[count:]] != [each.data_ptr() for each in weights]:
        raise _unknown_weight(type(layer))
    # The compiled graph may reuse its inputs' memory, while the recording still needs their values.
    given = [
        each.detach().clone().requires_grad_(bool(is_trained)) if any(trained) else each
        for each, is_trained in zip(inputs[:count], trained[:count], strict=True)
    ]
    remaining = iter(given)
    args, kwargs = replace_instances(type(...), lambda _: next(remaining), _parse(arguments))

    def run() -> Tensor:
        autocast = torch.autocast(device, casts, enabled=casts is not None, cache_enabled=False)
        with _autograd(any(trained)), autocast:
            return _unshared(function(layer, row, *args, **kwargs).to(dtype), given)

    output, sources = run(), [*(each for each in given if each.requires_grad), *weights]
    if output.requires_grad:
        _verify_sources(output, sources, (type(layer), name, len(weights)))
    if is_random:  # The function could not be repeated with the same random numbers.
        return output.detach().clone(), handle_for(_Recording(sources, output, None))
    return output.detach(), handle_for(_Recording(sources, output, run))


@not_compiled
def _differentiate(
    gradient: Tensor, output: Tensor, handle: Tensor, *_: Sequence[Any]
) -> list[Tensor]:
    """Return the gradients of the inputs that are trained."""
    recording: _Recording = _object(handle)
    recorded = recording.output
    # Under a budget for activation memory, the compiler may have overwritten the recorded output,
    # and have computed the same values again in another place.
    if recording.repeat and recorded.data_ptr() != output.data_ptr():
        recorded = recording.repeat()
    with autograd_restored():
        gradients = torch.autograd.grad(
            recorded, recording.sources, gradient, retains_graph(), materialize_grads=True
        )
    results: list[Tensor] = []
    for each in gradients:
        results.append(_unshared(each.detach(), [gradient, output, *results]))
    return results


def _object(handle: Tensor) -> Any:
    if (value := value_of(handle)) is None:
        raise RuntimeError(
            "a hook for saved tensors has copied a tensor that stands for a compiled layer's layout"
            "\nhint: have that hook return a tensor on the CPU as it is"
        )
    return value


def _verify_sources(output: Tensor, sources: list[Tensor], kind: tuple[type, str, int]) -> None:
    """Raise an error if an output depends on a weight that the compiled graph does not know."""
    if kind in _verified:
        return
    known = [leaf for each in sources for leaf in (leaves_of(each) or [each])]
    if not {*map(id, leaves_of(output))} <= {*map(id, known)}:
        raise _unknown_weight(kind[0])
    _verified.add(kind)


def _unknown_weight(kind: type) -> NotImplementedError:
    return NotImplementedError(
        f"{kind.__name__} uses a weight that torch.compile would give no gradient\n"
        "hint: apply torch.compiler.disable to the forward method of that module"
    )


@contextlib.contextmanager
def _autograd(records: bool) -> Iterator[None]:
    """Turn autograd on inside an operator, where the dispatcher has turned it off."""
    with autograd_restored(), separate_autograd() if records else torch.no_grad():
        yield


def _unshared(result: Tensor, others: Sequence[Tensor]) -> Tensor:
    """Return a tensor in the form that the compiler expects: contiguous, in memory of its own."""
    memory = result.untyped_storage().data_ptr()
    is_shared = any(other.untyped_storage().data_ptr() == memory for other in others)
    if is_shared or result.storage_offset() or not result.is_contiguous():
        return result.clone(memory_format=torch.contiguous_format)
    return result


def _call_on_fake_tensors(inputs: list[Tensor], *others: Any) -> tuple[Tensor, Tensor]:
    *_, shape, dtype = others
    return inputs[0].new_empty(shape, dtype=dtype), torch.empty(1, dtype=torch.int64, device="cpu")


def _differentiate_fake_tensors(
    gradient: Tensor,
    output: Tensor,
    handle: Tensor,
    sizes: list[int],
    ranks: list[int],
    dtypes: str,
) -> list[Tensor]:
    remaining = iter(sizes)
    return [
        gradient.new_empty([next(remaining) for _ in range(rank)], dtype=getattr(torch, dtype))
        for rank, dtype in zip(ranks, dtypes.split(), strict=True)
    ]


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    """Save the recording, and describe the sources, which the compiled graph need not keep."""
    tensors, *_, ctx.trained, _, _, _ = inputs
    sources = [each for each, is_trained in zip(tensors, ctx.trained, strict=True) if is_trained]
    ctx.sizes = [size for each in sources for size in each.shape]
    ctx.ranks = [each.ndim for each in sources]
    ctx.dtypes = " ".join(str(each.dtype).removeprefix("torch.") for each in sources)
    ctx.save_for_backward(*output)


def _backward(ctx: Any, gradient: Tensor, _: Tensor | None) -> tuple[Any, ...]:
    gradients = iter(_GRADIENTS(gradient, *ctx.saved_tensors, ctx.sizes, ctx.ranks, ctx.dtypes))
    of_inputs = [next(gradients) if is_trained else None for is_trained in ctx.trained]
    return of_inputs, *[None] * (len(ctx.needs_input_grad) - 1)


def _define(
    name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag
) -> Any:
    """Define an operator. ``torch.library.custom_op`` takes no tags in torch 2.6."""
    torch.library.define(f"lockstep::{name}", schema, tags=(*tags, *NOT_IN_CUDA_GRAPHS))
    torch.library.impl(f"lockstep::{name}", "default", real)
    torch.library.register_fake(f"lockstep::{name}", fake)
    return getattr(torch.ops.lockstep, name).default


def _define_call(name: str, is_random: bool) -> Any:
    # The compiler takes an operator's device from its first tensor, so the handles come later.
    schema = (
        "(Tensor[] inputs, Tensor module, Tensor layout, str name, str arguments, int[] trained, "
        "ScalarType? casts, SymInt[] shape, ScalarType dtype) -> (Tensor, Tensor)"
    )
    # With this tag, a checkpoint restores the random state before it repeats the operator.
    tags = [torch.Tag.nondeterministic_seeded] if is_random else []
    operator = _define(name, schema, partial(_call, is_random), _call_on_fake_tensors, *tags)
    torch.library.register_autograd(operator, _backward, setup_context=_save)
    return operator


CALL = _define_call("call", is_random=False)
CALL_RANDOM = _define_call("call_random", is_random=True)
_GRADIENTS = _define(
    "gradients",
    "(Tensor gradient, Tensor output, Tensor recording, SymInt[] sizes, int[] ranks, str dtypes)"
    " -> Tensor[]",
    _differentiate,
    _differentiate_fake_tensors,
)
