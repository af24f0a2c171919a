"""Finds out whether some code's results depend on certain values, without running the code twice.

Running a user's loss twice would repeat its side effects, and a gradient would miss whatever the
loss computes without one. So a tensor gets a *shadow*, a copy in which those values are changed.
Each operator that reads a tensor with a shadow then also runs on the shadows. If its two results
differ, the second one becomes the shadow of the first.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lockstep._upstream.torch.autograd import is_in_backward
from lockstep._upstream.torch.operators import written_arguments
from lockstep._upstream.torch.subclasses import replace_instances
from lockstep._upstream.torch.write_tracing import TorchDispatchMode, tensor_arguments

# Two results count as equal within this relative difference, since a GPU may add in any order.
_ROUNDING = 1e-5


class Shadows(TorchDispatchMode):
    """Calls ``action`` once if a changed value reaches a sum, a mean or any other small result.

    That happens even if the result is then multiplied by zero, as a term that warms up is. It also
    happens if the values cannot be followed further. Only kernels that bypass PyTorch's dispatcher,
    such as Triton's, go unnoticed.
    """

    supports_higher_order_operators = True

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._action, self._small, self._is_done = action, 1, False
        # A shadow belongs to a storage, so that all views of a tensor share its shadow.
        self._shadows = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()

    def change(self, tensor: Tensor, is_changed: Tensor, factor: float) -> None:
        """Give a tensor a shadow in which some rows' tokens are multiplied by a factor."""
        if self._is_done or not _is_plain(tensor):
            return
        self._small = max(self._small, len(tensor))  # One number for each sample is small too.
        self._ensure_shadow(tensor)[is_changed.to(tensor.device)] *= factor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:  # DTensor then calls the operators on its local tensors.
            return NotImplemented
        if is_in_backward():
            self._shadows.clear()
        if not self._shadows or getattr(func, "is_view", False):
            return func(*args, **kwargs)
        changed = None
        if any(map(self._has_shadow, tensor_arguments(args, kwargs))):
            try:
                changed = self._run_on_shadows(func, args, kwargs)
            except Exception:  # The changed values were invalid, or there was too little memory.
                self._finish()
        try:
            result = func(*args, **kwargs)
        except torch.OutOfMemoryError:  # The shadows may have taken the memory.
            changed = None
            self._finish()
            result = func(*args, **kwargs)
        if changed is not None:
            self._compare(result, changed)
        return result

    def _run_on_shadows(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace != "aten":
            raise NotImplementedError("a collective or a custom operator must not run twice")
        written = [args[i] if i < len(args) else kwargs.get(n) for i, n in written_arguments(func)]
        for tensor in tensor_arguments(written, {}):
            self._ensure_shadow(tensor)
        gpus = {tensor.device for tensor in tensor_arguments(args, kwargs) if tensor.is_cuda}
        args, kwargs = replace_instances(Tensor, self._shadow_of, (args, kwargs))
        with torch.random.fork_rng(gpus):  # The real call must draw the same numbers.
            return func(*args, **kwargs)

    def _compare(self, result: Any, changed: Any) -> None:
        if isinstance(result, int | float) and result != changed:
            return self._finish()
        pairs = zip(tensor_arguments(result, {}), tensor_arguments(changed, {}), strict=True)
        for real, shadow in pairs:
            if (real.shape, real.stride()) != (shadow.shape, shadow.stride()):
                return self._finish()
            if real.numel() <= self._small:
                if not torch.allclose(real, shadow, _ROUNDING, 0, equal_nan=True):
                    return self._finish()
            elif not torch.equal(real, shadow):
                self._shadows[real.untyped_storage()] = shadow.untyped_storage()
        return None

    def _finish(self) -> None:
        self._shadows.clear()
        if not self._is_done:
            self._is_done = True
            self._action()

    def _has_shadow(self, tensor: Tensor) -> bool:
        return _is_plain(tensor) and tensor.untyped_storage() in self._shadows

    def _ensure_shadow(self, tensor: Tensor) -> Tensor:
        if not self._has_shadow(tensor):
            self._shadows[tensor.untyped_storage()] = tensor.untyped_storage().clone()
        return self._shadow_of(tensor)

    def _shadow_of(self, tensor: Tensor) -> Tensor:
        """Return the same view of a tensor's shadow, or the tensor itself if it has none."""
        if not self._has_shadow(tensor):
            return tensor
        storage = self._shadows[tensor.untyped_storage()]
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
