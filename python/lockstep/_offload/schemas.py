"""What PyTorch declares about an operator."""

from functools import cache

import torch
from torch._ops import OpOverload

KEYS = torch._C.DispatchKey


@cache
def is_composite(func: OpOverload) -> bool:
    """Whether PyTorch defines the operator only in terms of others."""
    own = (KEYS.CPU, KEYS.CUDA, KEYS.CompositeExplicitAutograd)
    return has_kernel(func, KEYS.CompositeImplicitAutograd) and not any(
        has_kernel(func, key) for key in own
    )


@cache
def has_kernel(func: OpOverload, key: torch._C.DispatchKey) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)


@cache
def written_arguments(func: OpOverload) -> list[tuple[int, str]]:
    return [
        (position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
