"""The tensor that stands in for a weight."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._ops import OpOverload

from lockstep._offload import deferred, routing
from lockstep._offload.schemas import KEYS, has_kernel, is_composite, written_arguments
from lockstep._offload.streamer import Streamer
from lockstep._offload.weight import Weight

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten._to_copy.default)
_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16)


class OffloadedTensor(torch.Tensor):
    """A weight, or a view of one, that has no memory of its own.

    Its values are in the arena only while an operator reads them, wherever in the model that is.
    Views and autocast's copies are deferred, so what autograd saves for the backward pass is an
    OffloadedTensor too, and is loaded again then. Nothing outside can point into the arena.
    """

    _streamer: Streamer
    _weight: Weight
    _meta: torch.Tensor
    _chain: deferred.Chain

    # With a __torch_function__, modules would leave their fused paths and round differently.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(
        streamer: Streamer, weight: Weight, meta: torch.Tensor, chain: deferred.Chain = ()
    ) -> "OffloadedTensor":
        """Return the tensor, laid out like ``meta``, that ``chain`` makes of a weight."""
        # Always a normal tensor, as a view of one must be even in inference mode.
        with torch._C._InferenceMode(False):
            tensor: OffloadedTensor = torch.Tensor._make_wrapper_subclass(
                OffloadedTensor,
                meta.shape,
                strides=meta.stride(),
                storage_offset=meta.storage_offset(),
                dtype=meta.dtype,
                device=streamer.device,
            )
        # Compiled code that asks for a pointer would otherwise get a null one.
        storage = torch.Tensor.untyped_storage(tensor)
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _no_memory(weight))
        tensor._streamer, tensor._weight = streamer, weight
        tensor._meta, tensor._chain = meta, chain
        return tensor

    @staticmethod
    def for_weight(streamer: Streamer, weight: Weight) -> "OffloadedTensor":
        dtype = weight.scales.dtype if weight.scales else weight.dtype
        meta = torch.empty(weight.stored.shape, dtype=dtype, device="meta")
        return OffloadedTensor.of(streamer, weight, meta)

    def as_parameter(self, requires_grad: bool) -> torch.nn.Parameter:
        """Return a parameter that refuses gradients.

        It may still say that it requires them, because matmul chooses its kernel by that.
        """
        parameter = torch.nn.Parameter(self, self.is_floating_point() or self.is_complex())
        if parameter.requires_grad:
            parameter.register_hook(self._refuse_gradient)
        parameter.requires_grad = requires_grad
        return parameter

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            # Only in inference mode do these arrive whole. Take them apart as PyTorch would,
            # which tracks the parts' views unless it tracks the whole.
            tracked = has_kernel(func, KEYS.ADInplaceOrView)
            with torch._C._SetExcludeDispatchKeyGuard(KEYS.ADInplaceOrView, tracked):
                return func._op_dk(KEYS.CompositeImplicitAutograd, *args, **kwargs)
        first = args[0] if args else None
        if isinstance(first, OffloadedTensor) and first._is_unchanged_by(func, args[1:]):
            return first
        for position, name in written_arguments(func):
            written = args[position] if position < len(args) else kwargs.get(name)
            _replace(written, OffloadedTensor._refuse_change)
        if isinstance(first, OffloadedTensor):
            if func is aten._to_copy.default and first._is_idle_move(kwargs):
                return first._defer(aten.detach.default, (), {})
            if func.is_view or (func is aten._to_copy.default and first._is_autocast(kwargs)):
                return first._defer(func, args[1:], kwargs)
            if func in _COPIES and not first._streamer.has_room_for(first._weight):
                return func(first._read(), *args[1:], **kwargs)
            if func is aten.embedding.default and first._is_large_table(args[1]):
                return deferred.apply(first._chain, first._streamer.look_up(first._weight, args[1]))
        if (result := _run_by_experts(func, args, kwargs)) is not None:
            return result
        return _run(func, args, kwargs)

    def _is_unchanged_by(self, func: OpOverload, args: tuple[Any, ...]) -> bool:
        """PEFT loads the head that it saved beside an adapter, and parametrizes weights."""
        if func is aten.copy_.default:
            return args[0].shape == self.shape and torch.equal(self._read(), args[0].to(self))
        return func is aten.set_.source_Tensor and self._is(args[0])

    def _is(self, other: torch.Tensor) -> bool:
        return (
            isinstance(other, OffloadedTensor)
            and other._weight is self._weight
            and deferred.changes(other._chain) == deferred.changes(self._chain)
        )

    def _is_idle_move(self, options: dict[str, Any]) -> bool:
        """Whether a copy is to "cpu:0", which is Accelerate's name for where a weight is."""
        device = options.get("device")
        renames = self.is_cpu and device and device.type == "cpu" and device.index is not None
        return bool(renames) and options.get("dtype") in (None, self.dtype)

    def _is_autocast(self, options: dict[str, Any]) -> bool:
        """Whether a copy is like autocast's, which would be cached and saved for each weight."""
        narrows = options.get("dtype") in _AUTOCAST_DTYPES and self.dtype == torch.float32
        stays = options.get("device") in (None, self.device) and not options.get("pin_memory")
        return narrows and stays

    def _is_large_table(self, indices: torch.Tensor) -> bool:
        return (
            deferred.only_converts(self._chain)
            and self.dim() == 2
            and not isinstance(indices, OffloadedTensor)
            and self._streamer.reads_by_rows(self._weight)
        )

    def _defer(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def derive(meta: torch.Tensor, which: int | None) -> OffloadedTensor:
            chain = (*self._chain, deferred.Deferred(func, args, kwargs, which))
            return OffloadedTensor.of(self._streamer, self._weight, meta, chain)

        kwargs = {key: value for key, value in kwargs.items() if key != "device"}
        results = func(self._meta, *args, **kwargs)
        if isinstance(results, torch.Tensor):
            return derive(results, None)
        return [derive(meta, which) for which, meta in enumerate(results)]

    def _read(self) -> torch.Tensor:
        return deferred.apply(self._chain, self._streamer.read(self._weight))

    def _is_stack(self) -> bool:
        """Whether this is read by experts, and still has them along its first dimension."""
        return self._streamer.reads_by_experts(self._weight) and all(
            map(deferred.keeps_experts, self._chain)
        )

    def _for_experts(
        self, chosen: Sequence[int], use: Callable[[int, torch.Tensor], object]
    ) -> None:
        self._streamer.run_experts(
            self._weight,
            chosen,
            lambda expert, part: use(expert, deferred.apply(self._chain, part)[0]),
        )

    def _expert(self) -> tuple[int, deferred.Chain] | None:
        """If this is made from one expert of a stack, return which, and how from its part."""
        if not self._streamer.reads_by_experts(self._weight):
            return None
        return deferred.from_part(self._chain, self._weight.stored.shape[0])

    # What follows bypasses the dispatcher, and would otherwise find no memory behind the tensor.

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if self._is(value):
            return
        # As in peft.prepare_model_for_kbit_training. Nothing is lost, so it can be deferred.
        widens = self.dtype in _AUTOCAST_DTYPES and value.dtype == torch.float32
        if not (widens and value.device == self.device and self._read().float().equal(value)):
            self._refuse_change()
        wide = self._defer(aten._to_copy.default, (), {"dtype": torch.float32})
        torch.Tensor.data.__set__(self, wide)  # type: ignore[attr-defined]
        self._meta, self._chain = wide._meta, wide._chain

    def tolist(self) -> Any:
        return self._copy().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._copy().numpy(force=force)
        array.flags.writeable = False  # since a change would not reach the weight
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"OffloadedTensor({self._weight.name}, size={tuple(self.shape)}, dtype={self.dtype})"

    def data_ptr(self) -> NoReturn:
        self._refuse_memory()

    def untyped_storage(self) -> NoReturn:
        self._refuse_memory()

    def _copy(self) -> torch.Tensor:
        copy = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy.requires_grad_(self.requires_grad)

    def _refuse_gradient(self, gradient: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            f"{self._weight.name} is offloaded, so it cannot be trained\n"
            "hint: freeze the model with requires_grad_(False), then add adapters such as LoRA"
        )

    def _refuse_change(self) -> NoReturn:
        raise RuntimeError(
            f"{self._weight.name} is offloaded, so it cannot be changed, converted or moved\n"
            "hint: choose the dtype and the device when you offload; to change a weight, "
            "replace it with nn.Parameter(weight.detach().clone())"
        )

    def _refuse_memory(self) -> NoReturn:
        raise RuntimeError(_no_memory(self._weight))


def _no_memory(weight: Weight) -> str:
    return (
        f"{weight.name} is offloaded, so it has no memory to save or to point at\n"
        "hint: its checkpoint is unchanged, so save only what you trained; "
        "weight.clone() gives an ordinary tensor"
    )


def _run_by_experts(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func.name() not in routing.OPERATORS:
        return None
    position, operator = routing.OPERATORS[func.name()]
    stack = args[position]
    if len(_offloaded(args, kwargs)) != 1 or not isinstance(stack, OffloadedTensor):
        return None
    return operator(stack._for_experts, *args, **kwargs) if stack._is_stack() else None


def _run(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator on the real values of its arguments."""
    found = _offloaded(args, kwargs)
    if any(tensor._expert() for tensor in found):
        return _run_on_expert(func, args, kwargs, found)
    streamer = found[0]._streamer
    step = tuple(dict.fromkeys(t._weight for t in found if t._streamer is streamer))
    if any(tensor._streamer is not streamer for tensor in found):
        # Comparing two offloaded models, say. Holding both arenas at once could deadlock.
        args, kwargs = _replace(
            (args, kwargs), lambda t: t if t._streamer is streamer else t.clone()
        )

    def compute(weights: list[torch.Tensor]) -> Any:
        values = dict(zip(step, weights, strict=True))

        def real(tensor: OffloadedTensor) -> torch.Tensor:
            return deferred.apply(tensor._chain, values[tensor._weight])

        return _unalias(func(*_replace(args, real), **_replace(kwargs, real)), weights)

    return streamer.run(step, compute)


def _run_on_expert(
    func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], found: list[OffloadedTensor]
) -> Any:
    """Run an operator on one expert's matrix. Beside other weights, that must be a copy."""
    tensor, results = found[0], []
    if len(found) > 1 or (choice := tensor._expert()) is None:
        args, kwargs = _replace((args, kwargs), lambda t: t.clone() if t._expert() else t)
        return func(*args, **kwargs)

    def compute(_: int, part: torch.Tensor) -> None:
        value = deferred.apply(choice[1], part)
        real_args, real_kwargs = _replace((args, kwargs), lambda _: value)
        results.append(_unalias(func(*real_args, **real_kwargs), [part]))

    tensor._streamer.run_experts(tensor._weight, [choice[0]], compute)
    return results[0]


def _offloaded(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[OffloadedTensor]:
    found: list[OffloadedTensor] = []
    _replace((args, kwargs), found.append)
    return found


def _unalias(result: Any, weights: list[torch.Tensor]) -> Any:
    """Copy a result that is a view though its operator does not say so, as with unsafe_split."""
    if isinstance(result, list | tuple):
        return type(result)([_unalias(item, weights) for item in result])
    if type(result) is torch.Tensor and result.layout == torch.strided:
        storage = result.untyped_storage()
        if any(storage is weight.untyped_storage() for weight in weights):
            return result.clone()
    return result


def _replace(value: Any, function: Callable[[OffloadedTensor], Any]) -> Any:
    """Apply a function to each OffloadedTensor in an operator's arguments."""
    if isinstance(value, OffloadedTensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_replace(item, function) for item in value])
    if type(value) is dict:
        return {key: _replace(item, function) for key, item in value.items()}
    return value
