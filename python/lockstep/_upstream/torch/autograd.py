"""Private names and undocumented behaviour of autograd. Tested with torch 2.6 to 2.16."""

from collections.abc import Callable
from typing import Any

import torch


def is_in_func_transform() -> bool:
    """Report whether the caller runs under a transform of ``torch.func``, such as ``grad``."""
    return torch._C._are_functorch_transforms_active()


def after_backward(function: Callable[[], None]) -> None:
    """Call a function when the backward pass that is running ends, as DDP and FSDP do."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def is_from_reentrant_checkpoint(error: RuntimeError) -> bool:
    """Report whether ``torch.autograd.grad`` failed because the graph has a reentrant checkpoint.

    The error has no type of its own. If its text changes, the caller raises the error again.
    """
    return "use_reentrant" in str(error)


def retains_graph() -> bool:
    """Report whether the running backward pass was started with ``retain_graph=True``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def leaves_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the weights that a backward pass from a tensor would give a gradient."""
    return list(edges_into_leaves(tensor))


def edges_into_leaves(tensor: torch.Tensor) -> dict[torch.Tensor, list[tuple[Any, int]]]:
    """Map each weight that a tensor depends on to the nodes that compute a part of its gradient.

    Each node comes with the position of that part among the node's results.
    """
    pending, seen = [tensor.grad_fn], set()
    edges: dict[torch.Tensor, list[tuple[Any, int]]] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            for position, (earlier, _) in enumerate(node.next_functions):
                pending.append(earlier)
                if isinstance(earlier, torch._C._functions.AccumulateGrad):
                    edges.setdefault(earlier.variable, []).append((node, position))
    return edges


def is_in_function_forward() -> bool:
    """Report whether the ``forward`` method of an autograd function is running.

    That method runs without forward-mode gradients, which ``no_grad`` leaves on.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_in_backward() -> bool:
    """Report whether the caller runs as part of a backward pass."""
    return backward_number() is not None


def backward_number() -> int | None:
    """Return a number that identifies the running backward pass, or None outside such a pass."""
    number: int = torch._C._current_graph_task_id()
    return None if number == -1 else number
