"""Private names of torch with which to watch the operators that some code calls.

A dispatch mode sees every operator after Python's conveniences, such as indexing and assignment,
have been taken apart. No public interface does that. Tested with torch 2.16.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves


def tensor_arguments(args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Return the tensors among an operator's arguments, including those in lists."""
    return [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]


def writes_in_place(operator: Any) -> bool:
    """Report whether an operator changes one of its arguments."""
    return bool(operator._schema.is_mutable)
