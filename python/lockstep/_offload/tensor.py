"""The tensor that stands in for a weight."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch._ops import OpOverload

from lockstep._offload.streamer import Streamer
from lockstep._offload.weight import Weight

aten = torch.ops.aten

_KEYS = torch._C.DispatchKey
_COPIES = (aten.clone.default, aten._to_copy.default)
_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16)


class _Deferred(NamedTuple):
    """An operator that is yet to be applied to a weight, and which of its results is meant."""

    func: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    which: int | None

    def apply(self, tensor: torch.Tensor) -> torch.Tensor:
        results = self.func(tensor, *self.args, **self.kwargs)
        result: torch.Tensor = results if self.which is None else results[self.which]
        return result


class OffloadedTensor(torch.Tensor):
    """A weight, or a view of one, that has no memory of its own.

    Its values are in the arena only while an operator reads them, wherever in the model that is.
    Views and autocast's copies are deferred, so what autograd saves for the backward pass is an
    OffloadedTensor too, and is loaded again then. Nothing outside can point into the arena.
    """

    _streamer: Streamer
    _weight: Weight
    _meta: torch.Tensor
    _deferred: tuple[_Deferred, ...]

    # With a __torch_function__, modules would leave their fused paths and round differently.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(
        streamer: Streamer, weight: Weight, meta: torch.Tensor, deferred: tuple[_Deferred, ...] = ()
    ) -> "OffloadedTensor":
        """Return the tensor, laid out like ``meta``, that ``deferred`` makes of a weight."""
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
        tensor._meta, tensor._deferred = meta, deferred
        return tensor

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
        if _is_composite(func):
            # Only in inference mode do these arrive whole. Take them apart as PyTorch would,
            # which tracks the parts' views unless it tracks the whole.
            tracked = _has(func, _KEYS.ADInplaceOrView)
            with torch._C._SetExcludeDispatchKeyGuard(_KEYS.ADInplaceOrView, tracked):
                return func._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)
        first = args[0] if args else None
        if (
            func is aten.copy_.default
            and isinstance(first, OffloadedTensor)
            and first._has(args[1])
        ):
            return first  # as when PEFT loads the head that it saved beside an adapter
        for position, name in _written_arguments(func):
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
                return first._streamer.look_up(first._weight, args[1])
        return _run(func, args, kwargs)

    def _has(self, values: torch.Tensor) -> bool:
        """Whether copying ``values`` into this would change nothing."""
        return values.shape == self.shape and torch.equal(self._read(), values.to(self))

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
            not self._changes()
            and self.dim() == 2
            and not isinstance(indices, OffloadedTensor)
            and self._streamer.reads_by_rows(self._weight)
        )

    def _defer(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def derive(meta: torch.Tensor, which: int | None) -> OffloadedTensor:
            deferred = (*self._deferred, _Deferred(func, args, kwargs, which))
            return OffloadedTensor.of(self._streamer, self._weight, meta, deferred)

        kwargs = {key: value for key, value in kwargs.items() if key != "device"}
        results = func(self._meta, *args, **kwargs)
        if isinstance(results, torch.Tensor):
            return derive(results, None)
        return [derive(meta, which) for which, meta in enumerate(results)]

    def _finish(self, value: torch.Tensor) -> torch.Tensor:
        """Return what this tensor stands for, given the value of its weight."""
        for deferred in self._deferred:
            value = deferred.apply(value)
        return value

    def _read(self) -> torch.Tensor:
        return self._finish(self._streamer.read(self._weight))

    def _changes(self) -> tuple[_Deferred, ...]:
        return tuple(step for step in self._deferred if step.func is not aten.detach.default)

    # What follows bypasses the dispatcher, and would otherwise find no memory behind the tensor.

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        same = isinstance(value, OffloadedTensor) and value._weight is self._weight
        if not same or value._changes() != self._changes():
            self._refuse_change()

    def tolist(self) -> Any:
        return self._copy().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._copy().numpy(force=force)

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


def _run(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator on the real values of its arguments."""
    found: list[OffloadedTensor] = []
    _replace((args, kwargs), found.append)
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
            return tensor._finish(values[tensor._weight])

        return _unalias(func(*_replace(args, real), **_replace(kwargs, real)), weights)

    return streamer.run(step, compute)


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


@cache
def _is_composite(func: OpOverload) -> bool:
    """Whether PyTorch defines the operator only in terms of others."""
    own = (_KEYS.CPU, _KEYS.CUDA, _KEYS.CompositeExplicitAutograd)
    return _has(func, _KEYS.CompositeImplicitAutograd) and not any(_has(func, key) for key in own)


@cache
def _has(func: OpOverload, key: torch._C.DispatchKey) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)


@cache
def _written_arguments(func: OpOverload) -> list[tuple[int, str]]:
    return [
        (position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
