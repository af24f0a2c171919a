"""Private names of ``torch.Tensor``. Tested with torch 2.6 and 2.16."""

from typing import Any, TypeVar

import torch

Subclass = TypeVar("Subclass", bound=torch.Tensor)

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""As a subclass's ``__torch_function__``, this makes PyTorch treat the subclass as having none."""


def tensor_without_memory(
    subclass: type[Subclass], like: torch.Tensor, device: torch.device, error: str
) -> Subclass:
    """Return an instance of a tensor subclass that claims to be on a device, but has no memory.

    A public constructor can only make such a tensor on the meta device.

    Args:
        like: A tensor with the shape, strides, offset and dtype that the result should have.
        error: The message of the error that compiled code gets if it asks for the tensor's data
            pointer. Without it, that code would get a null pointer and crash the process.
    """
    tensor: Subclass = torch.Tensor._make_wrapper_subclass(
        subclass,
        like.shape,
        strides=like.stride(),
        storage_offset=like.storage_offset(),
        dtype=like.dtype,
        device=device,
    )
    storage = torch.Tensor.untyped_storage(tensor)  # The subclass may override this method.
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, error)
    return tensor


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Report whether a tensor has a hook from ``register_hook``."""
    return bool(tensor._backward_hooks)


def write_count(tensor: torch.Tensor) -> int:
    """Return autograd's counter of the changes that were made to a tensor in place."""
    return tensor._version
