"""The cache that a packed call returns, if the unpacked call would have returned one by default."""

from collections.abc import Callable
from typing import Any

from transformers import DynamicCache

# The names of the attributes in which a real cache keeps its state.
_STATE = frozenset(vars(DynamicCache()))


class DeferredCache(DynamicCache):
    """A cache that is computed only when it is first used, by making the unpacked call after all.

    Most configs turn the cache on, so most calls return one. But hardly any caller uses the cache
    without having passed ``use_cache=True``.
    """

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute

    def __getattr__(self, name: str) -> Any:
        """Python calls this for missing attributes, and all of a cache's state is missing here."""
        if name not in _STATE:
            raise AttributeError(name)
        return getattr(self._become_real(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._become_real().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return "DeferredCache()"

    def _become_real(self) -> Any:
        real = self._compute()
        self.__class__, self.__dict__ = type(real), vars(real)
        return self
