"""The tensor that replaces an offloaded parameter, and loads it when an operator reads it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from lockstep._model.head.sources import ConstantWeight
from lockstep._offload.source import WeightSource
from lockstep._offload.tensor import deferred, routing
from lockstep._offload.weight import Weight
from lockstep._upstream.torch.operators import (
    TO_COPY,
    Operator,
    is_composite,
    run_composite,
    written_arguments,
)
from lockstep._upstream.torch.tensors import NO_TORCH_FUNCTION, tensor_without_memory

aten = torch.ops.aten

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]

_COPY_OPERATORS = (aten.clone.default, TO_COPY)
_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16)


class OffloadedTensor(ConstantWeight):
    """A weight, or a view of a weight, that has no memory of its own.

    The weight's values are certain to be in the arena only while an operator reads them, wherever
    in the model that operator is. Views and autocast's copies are deferred. What autograd saves for
    the backward pass is therefore an ``OffloadedTensor`` too, which is loaded again at that time,
    and no tensor outside this class ever points into the arena.
    """

    _streamer: WeightSource
    _weight: Weight
    _chain: deferred.Chain  # The operators that lead from the weight to this tensor.
    _meta: torch.Tensor  # A tensor on the meta device with this tensor's layout and dtype.

    # If the class had a __torch_function__, modules would avoid their fused kernels, and results
    # would differ from those in memory by rounding.
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def for_weight(cls, streamer: WeightSource, weight: Weight) -> "OffloadedTensor":
        """Return the tensor for a whole weight."""
        dtype = weight.scales.dtype if weight.scales else weight.dtype
        meta = torch.empty(weight.stored.shape, dtype=dtype, device="meta")
        return cls._create(streamer, weight, (), meta)

    @classmethod
    def _create(
        cls, streamer: WeightSource, weight: Weight, chain: deferred.Chain, meta: torch.Tensor
    ) -> "OffloadedTensor":
        # A view of a normal tensor must be a normal tensor, even if it is made in inference mode.
        with torch.inference_mode(False):
            error = cls._no_memory_message(weight)
            tensor = tensor_without_memory(cls, meta, streamer.device, error)
        tensor._streamer, tensor._weight = streamer, weight
        tensor._chain, tensor._meta = chain, meta
        return tensor

    def as_parameter(self, requires_grad: bool) -> torch.nn.Parameter:
        """Return this tensor as a parameter that raises an error if a gradient reaches it.

        The parameter may still have ``requires_grad``, because matmul chooses its kernel by that
        flag, and results must equal those of the model in memory.
        """
        parameter = torch.nn.Parameter(self, self.is_floating_point() or self.is_complex())
        if parameter.requires_grad:
            parameter.register_hook(self._refuse_gradient)
        parameter.requires_grad = requires_grad
        return parameter

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: Any, args: _Args = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):  # Except in inference mode, autograd has already taken these apart.
            return run_composite(func, args, kwargs)
        first = args[0] if args and isinstance(args[0], OffloadedTensor) else None
        if first is not None and first._is_rewritten_as_it_is(func, args[1:]):
            return first
        for position, name in written_arguments(func):
            written = args[position] if position < len(args) else kwargs.get(name)
            _map_offloaded(written, lambda tensor: tensor._refuse_change())
        result = None if first is None else first._run_without_arena(func, args[1:], kwargs)
        if result is None:
            result = _run_on_chosen_experts(func, args, kwargs)
        return _run(func, args, kwargs) if result is None else result

    def _is_rewritten_as_it_is(self, operator: Operator, args: _Args) -> bool:
        """Report whether an operator that writes to this tensor would leave its values the same.

        PEFT does that when it loads the head that it saved beside an adapter, and when it
        parametrizes a weight.
        """
        if operator is aten.copy_.default:
            source = args[0]
            return source.shape == self.shape and torch.equal(self._read_copy(), source.to(self))
        return operator is aten.set_.source_Tensor and self._is_alias_of(args[0])

    def _run_without_arena(self, operator: Operator, args: _Args, kwargs: _Kwargs) -> Any:
        """Run an operator on this tensor if that needs no slot in the arena, or return None."""
        if operator is TO_COPY and self._is_move_to_own_device(kwargs):
            return self._defer(aten.detach.default, (), {})
        if operator.is_view or (operator is TO_COPY and self._is_autocast(kwargs)):
            return self._defer(operator, args, kwargs)
        if operator in _COPY_OPERATORS and not self._streamer.loads_whole(self._weight):
            return operator(self._read_copy(), *args, **kwargs)
        if operator is aten.embedding.default and self._is_read_by_rows(args[0]):
            return deferred.apply(self._chain, self._streamer.look_up(self._weight, args[0]))
        return None

    def _is_alias_of(self, other: torch.Tensor) -> bool:
        return (
            isinstance(other, OffloadedTensor)
            and other._weight is self._weight
            and deferred.without_detach(other._chain) == deferred.without_detach(self._chain)
        )

    def _is_move_to_own_device(self, options: _Kwargs) -> bool:
        """Report whether a copy only goes from "cpu" to "cpu:0", as Accelerate asks it to."""
        device = options.get("device")
        to_numbered_cpu = device is not None and device.type == "cpu" and device.index is not None
        return self.is_cpu and to_numbered_cpu and options.get("dtype") in (None, self.dtype)

    def _is_autocast(self, options: _Kwargs) -> bool:
        """Report whether a copy is like autocast's, which autograd would keep for every weight."""
        narrows = options.get("dtype") in _AUTOCAST_DTYPES and self.dtype == torch.float32
        stays = options.get("device") in (None, self.device) and not options.get("pin_memory")
        return narrows and stays

    def _is_read_by_rows(self, indices: torch.Tensor) -> bool:
        return (
            deferred.only_converts(self._chain)
            and self.dim() == 2
            and not isinstance(indices, OffloadedTensor)
            and self._streamer.reads_by_rows(self._weight)
        )

    def _defer(self, operator: Operator, args: _Args, kwargs: _Kwargs) -> Any:
        """Return an operator's result as one or more offloaded tensors, and read nothing."""
        kwargs = {key: value for key, value in kwargs.items() if key != "device"}

        def derive(meta: torch.Tensor, result_index: int | None) -> OffloadedTensor:
            chain = (*self._chain, deferred.DeferredOp(operator, args, kwargs, result_index))
            return self._create(self._streamer, self._weight, chain, meta)

        results = operator(self._meta, *args, **kwargs)
        if isinstance(results, torch.Tensor):
            return derive(results, None)
        return [derive(meta, index) for index, meta in enumerate(results)]

    def _read_copy(self) -> torch.Tensor:
        return deferred.apply(self._chain, self._streamer.read_copy(self._weight))

    def _is_stack(self) -> bool:
        """Report whether this tensor is loaded by experts, and has them as its first dimension."""
        return self._streamer.reads_by_experts(self._weight) and all(
            map(deferred.keeps_experts, self._chain)
        )

    def _for_each_expert(
        self, chosen: Sequence[int], use: Callable[[int, torch.Tensor], object]
    ) -> None:
        self._streamer.run_experts(
            self._weight,
            chosen,
            lambda expert, loaded: use(expert, deferred.apply(self._chain, loaded)[0]),
        )

    def _selected_expert(self) -> tuple[int, deferred.Chain] | None:
        """For a view of one expert, return the expert and the chain from its slice."""
        if not self._streamer.reads_by_experts(self._weight):
            return None
        return deferred.selected_expert(self._chain, self._weight.stored.shape[0])

    # The methods below bypass the dispatcher, and would otherwise look for the tensor's memory.

    @property
    def data(self) -> torch.Tensor:
        """The tensor without autograd. Only the same values can be assigned to it."""
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if self._is_alias_of(value):
            return
        # peft.prepare_model_for_kbit_training widens weights to float32. That loses nothing, so it
        # can be done again at each read.
        widens = self.dtype in _AUTOCAST_DTYPES and value.dtype == torch.float32
        if not (widens and value.device == self.device and self._read_copy().float().equal(value)):
            self._refuse_change()
        wide = self._defer(TO_COPY, (), {"dtype": torch.float32})
        torch.Tensor.data.__set__(self, wide)  # type: ignore[attr-defined]
        self._meta, self._chain = wide._meta, wide._chain

    def tolist(self) -> Any:
        """Return the values as nested lists."""
        return self._ordinary_copy().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Return a copy as an array. It is read-only, since a change would not reach the weight."""
        array = self._ordinary_copy().numpy(force=force)
        array.flags.writeable = False
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._ordinary_copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary_copy().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"OffloadedTensor({self._weight.name}, size={tuple(self.shape)}, dtype={self.dtype})"

    def data_ptr(self) -> NoReturn:
        """Raise, because the tensor has no memory."""
        raise RuntimeError(self._no_memory_message(self._weight))

    def untyped_storage(self) -> NoReturn:
        """Raise, because the tensor has no memory."""
        raise RuntimeError(self._no_memory_message(self._weight))

    def _ordinary_copy(self) -> torch.Tensor:
        """Return a tensor or parameter with the same values in memory of its own."""
        copy = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy.requires_grad_(self.requires_grad)

    @staticmethod
    def _no_memory_message(weight: Weight) -> str:
        return (
            f"{weight.name} is offloaded, so it has no memory to save or to point at\n"
            "hint: its checkpoint is unchanged, so save only what you trained; "
            "weight.clone() gives an ordinary tensor"
        )

    def _refuse_gradient(self, gradient: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            f"{self._weight.name} is offloaded, so it cannot be trained\n"
            "hint: offload with train=True, or freeze the model with requires_grad_(False) and "
            "add adapters such as LoRA"
        )

    def _refuse_change(self) -> NoReturn:
        raise RuntimeError(
            f"{self._weight.name} is offloaded, so it cannot be changed, converted or moved\n"
            "hint: choose the dtype and the device when you offload; to change a weight, "
            "replace it with nn.Parameter(weight.detach().clone())"
        )


def find_streamer(model: torch.nn.Module) -> WeightSource | None:
    """Return the streamer of a model's first offloaded parameter, or None if it has none."""
    return next((p._streamer for p in model.parameters() if isinstance(p, OffloadedTensor)), None)


def reloads_weights(model: torch.nn.Module) -> bool:
    """Report whether a model has offloaded weights that do not all stay in memory."""
    offloaded = (p for p in model.parameters() if isinstance(p, OffloadedTensor))
    return not all(parameter._streamer.keeps_everything() for parameter in offloaded)


def _run(operator: Operator, args: _Args, kwargs: _Kwargs) -> Any:
    """Load an operator's offloaded arguments as one step, and run the operator on their values."""
    tensors = _offloaded_in(args, kwargs)
    if any(tensor._selected_expert() for tensor in tensors):
        return _run_on_selected_expert(operator, args, kwargs, tensors)
    streamer = tensors[0]._streamer
    step = tuple(dict.fromkeys(t._weight for t in tensors if t._streamer is streamer))
    if any(tensor._streamer is not streamer for tensor in tensors):
        # The operator reads two offloaded models, perhaps to compare them. To hold the locks of
        # both at once could deadlock, so the other model's weights are copied first.
        args, kwargs = _map_offloaded(
            (args, kwargs), lambda t: t if t._streamer is streamer else t.clone()
        )

    def compute(loaded: list[torch.Tensor]) -> Any:
        values = dict(zip(step, loaded, strict=True))

        def value_of(tensor: OffloadedTensor) -> torch.Tensor:
            return deferred.apply(tensor._chain, values[tensor._weight])

        result = operator(*_map_offloaded(args, value_of), **_map_offloaded(kwargs, value_of))
        return _copy_views_of(loaded, result)

    return streamer.run(step, compute)


def _run_on_chosen_experts(operator: Operator, args: _Args, kwargs: _Kwargs) -> Any:
    """Run an operator that applies a router's choice to a stack. Return None for any other."""
    if (replacement := routing.REPLACEMENTS.get(operator.name())) is None:
        return None
    stack = args[replacement.stack_position]
    is_only_weight = isinstance(stack, OffloadedTensor) and len(_offloaded_in(args, kwargs)) == 1
    if not (is_only_weight and stack._is_stack()):
        return None
    return replacement.function(stack._for_each_expert, *args, **kwargs)


def _run_on_selected_expert(
    operator: Operator, args: _Args, kwargs: _Kwargs, tensors: list[OffloadedTensor]
) -> Any:
    """Run an operator that reads a view of one expert, such as ``stack[3]``."""
    tensor, results = tensors[0], []
    if len(tensors) > 1 or (selected := tensor._selected_expert()) is None:
        # Loading the operator's other weights could evict the expert, so the expert is copied.
        args, kwargs = _map_offloaded(
            (args, kwargs), lambda t: t.clone() if t._selected_expert() else t
        )
        return operator(*args, **kwargs)
    expert, chain = selected

    def compute(_: int, loaded: torch.Tensor) -> None:
        value = deferred.apply(chain, loaded)
        real_args, real_kwargs = _map_offloaded((args, kwargs), lambda _: value)
        results.append(_copy_views_of([loaded], operator(*real_args, **real_kwargs)))

    tensor._streamer.run_experts(tensor._weight, [expert], compute)
    return results[0]


def _copy_views_of(loaded: list[torch.Tensor], result: Any) -> Any:
    """Copy each tensor of a result that points into the arena.

    A few operators, such as ``unsafe_split``, return views although their schemas do not say so.
    """
    if isinstance(result, list | tuple):
        return type(result)([_copy_views_of(loaded, item) for item in result])
    if type(result) is torch.Tensor and result.layout == torch.strided:
        storage = result.untyped_storage()
        if any(storage is weight.untyped_storage() for weight in loaded):
            return result.clone()
    return result


def _offloaded_in(args: _Args, kwargs: _Kwargs) -> list[OffloadedTensor]:
    tensors: list[OffloadedTensor] = []
    _map_offloaded((args, kwargs), tensors.append)
    return tensors


def _map_offloaded(value: Any, function: Callable[[OffloadedTensor], Any]) -> Any:
    """Replace each offloaded tensor in an operator's arguments with a function's result for it."""
    if isinstance(value, OffloadedTensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map_offloaded(item, function) for item in value])
    if type(value) is dict:
        return {key: _map_offloaded(item, function) for key, item in value.items()}
    return value
