"""The cache that a packed call returns, where the plain call would have returned one unasked."""

from collections.abc import Callable
from typing import Any

from transformers import DynamicCache


class DeferredCache(DynamicCache):
    """A cache that is computed only if it is used, by making the plain call after all.

    Most configs turn the cache on, so most calls return one. Hardly any caller uses it without
    having passed ``use_cache=True``.
    """

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute

    def __getattr__(self, name: str) -> Any:
        """Python calls this only for what is missing, which is all of a cache's own state."""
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


_STATE = frozenset(vars(DynamicCache()))
