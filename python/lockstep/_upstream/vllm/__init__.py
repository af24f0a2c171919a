"""Private names and patches of vLLM. Tested with vLLM 0.36.

This file does not import vLLM, so a trainer can use it. Only a worker imports ``reloading``.
"""

import importlib.metadata

_FIRST_RELEASE_WITH_RELOADING = (0, 36)


def is_vllm_module(module: object) -> bool:
    """Report whether vLLM defines a module's class or one of its bases."""
    return any(kind.__module__.startswith("vllm.") for kind in type(module).__mro__)


def has_reloading() -> bool:
    """Report whether a vLLM is installed that is new enough for ``reloading``."""
    try:
        major, minor, *_ = importlib.metadata.version("vllm").split(".")
    except importlib.metadata.PackageNotFoundError:
        return False
    return (int(major), int(minor)) >= _FIRST_RELEASE_WITH_RELOADING
