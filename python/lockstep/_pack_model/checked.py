"""Remembers what the checks of a model found, and runs another when a call goes beyond them."""

import sys
import threading
from typing import Any

import torch

from lockstep._pack_model.arguments import Arguments
from lockstep._pack_model.backbone import Backbone
from lockstep._pack_model.check import Check, Findings

_HEADROOM = 2  # how many times longer than a call's row the checked row is, to spare later checks

_one_at_a_time = threading.Lock()


class Checked:
    """What is known of one model."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._findings: dict[tuple[Any, ...], Findings] = {}
        self._tokens = 0  # the longest row in which a sample's place is known not to matter
        self._is_final = False
        self._width = 0

    @property
    def width(self) -> int:
        """The widest batch in which only the distances between positions are known to matter."""
        is_relative = all(
            found.counts_from_zero or found.fault for found in [*self._findings.values()]
        )
        return self._width if is_relative else 0

    def findings(self, call: Arguments, exchanges: bool, is_sharded: bool) -> Findings:
        """Return what the model allows in a call like this one."""
        differentiates = torch.is_grad_enabled() and not is_sharded
        circumstances = self._backbone.circumstances(call), differentiates, exchanges
        with _one_at_a_time:
            if circumstances not in self._findings:
                self._findings[circumstances] = Check(self._backbone, call).findings(exchanges)
            return self._findings[circumstances]

    def room(self, call: Arguments, tokens: int, is_sharded: bool) -> int:
        """Return how many tokens of samples a call's packed row may have, after trying so many.

        A sharded model is checked only once, since the other ranks could not know of a later check.
        """
        rows, width = call.tokens.shape[:2]
        padding = rows + 1  # the most tokens that stand for padding
        with _one_at_a_time:
            if max(tokens + padding, width) > self._tokens and not self._is_final:
                self._check_long_row(call, _HEADROOM * max(tokens + padding, width), is_sharded)
        # Llama 4 scales attention by a token's place in its row, from this place on.
        longest = min(self._tokens, getattr(self._backbone.config, "floor_scale", sys.maxsize) - 1)
        return longest - padding if width <= longest else 0

    def _check_long_row(self, call: Arguments, tokens: int, is_sharded: bool) -> None:
        width = _HEADROOM * call.tokens.shape[1]
        holds, shifts = Check(self._backbone, call).long_row(tokens, width)
        self._is_final = is_sharded or not holds
        if holds:
            self._tokens = sys.maxsize if is_sharded else tokens
            self._width = max(self._width, width * shifts)
