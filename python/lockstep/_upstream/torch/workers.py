"""The private variable behind ``torch.utils.data.get_worker_info``.

Lockstep starts the processes that read a PyTorch stream itself, so that the number of workers which
the stream sees can span all ranks. PyTorch has no public way to say which worker a process is.

Tested with torch 2.6 to 2.16.
"""

from typing import Any

import torch.utils.data

from lockstep._upstream import changed, require


def set_worker_info(info: Any) -> None:
    """Make ``get_worker_info()`` return an object in this process.

    Raises:
        UpstreamChanged: PyTorch keeps the object elsewhere. Without this error, every worker would
            believe that it is alone, and would read every row.
    """
    require(torch.utils.data, "_utils")
    require(torch.utils.data._utils, "worker")
    module = torch.utils.data._utils.worker
    require(module, "_worker_info")
    module._worker_info = info
    if torch.utils.data.get_worker_info() is not info:
        raise changed("torch", "get_worker_info() no longer returns _worker_info")
