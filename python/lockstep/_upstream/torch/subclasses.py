"""Private names that a lazy tensor subclass needs. Tested with torch 2.6 to 2.16."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only

Subclass = TypeVar("Subclass", bound=torch.Tensor)
Kind = TypeVar("Kind")

without_subclass_overrides: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
"""Within this context, no subclass's ``__torch_function__`` is called."""


def empty_wrapper(
    subclass: type[Subclass], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Subclass:
    """Return an instance of a subclass that has no memory, and that autograd may use as a gradient.

    Unlike the result of ``tensor_without_memory``, its storage may be asked for its address. The
    autograd engine does that when it passes a gradient from one CUDA stream to another.
    """
    tensor: Subclass = torch.Tensor._make_wrapper_subclass(
        subclass, shape, dtype=dtype, device=device
    )
    return tensor


def replace_instances(kind: type[Kind], function: Callable[[Kind], Any], tree: Any) -> Any:
    """Apply a function to each instance of a class inside nested tuples, lists and dictionaries."""
    return tree_map_only(kind, function, tree)


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Let autograd and ``__torch_function__`` work inside ``__torch_dispatch__``.

    The dispatcher turns both off there, so ``torch.enable_grad`` alone would record nothing.
    """
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as guards:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            if not torch.is_inference_mode_enabled():  # That mode turns autograd off by itself.
                guards.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        guards.enter_context(torch._C._EnableTorchFunction())
        yield
