"""Remembers what the checks of a model found, and checks again when a call goes beyond them."""

import sys
from typing import Any

import torch

from lockstep import _distributed
from lockstep._model.sandbox import one_check_at_a_time
from lockstep._pack_model.arguments import BackboneCall
from lockstep._pack_model.backbone import Backbone
from lockstep._pack_model.check import BackboneCheck, Findings
from lockstep._pack_model.images import CallsImages
from lockstep._upstream.sharding import sharding_groups

# The row that is checked is this many times as long as the call needs, so that few later calls need
# another check.
_HEADROOM = 2


class CheckCache:
    """Everything that checks have found out about one backbone."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._findings: dict[tuple[Any, ...], Findings] = {}
        self._with_images: dict[tuple[Any, ...], dict[tuple[Any, ...], Findings]] = {}
        self._longest_row = 0  # In a row of up to this length, a token's index does not matter.
        self._may_check_longer = True
        self._renumbering_width = 0

    @property
    def renumbering_width(self) -> int:
        """The width of the widest batch whose samples may count their positions from zero.

        Up to this width, the model is known to depend only on the distances between positions.
        """
        findings = list(self._findings.values())  # Another thread may be adding an entry.
        is_relative = all(found.counts_from_zero or found.fault for found in findings)
        return self._renumbering_width if is_relative else 0

    def findings(self, call: BackboneCall, exchanges: bool, is_sharded: bool) -> Findings:
        """Return what the model allows in a call like this one, and run a check if necessary."""
        differentiates = torch.is_grad_enabled() and not is_sharded
        # The ranks of a sharded model check together, and only some may have token types.
        token_types = () if is_sharded else call.token_types
        key = self._backbone.circumstances(call), differentiates, exchanges, token_types
        with one_check_at_a_time:
            if key not in self._findings:
                self._findings[key] = BackboneCheck(self._backbone, call).findings(exchanges)
            return self._findings[key]

    def findings_with_images(
        self, call: BackboneCall, images: CallsImages | None, text: Findings, is_sharded: bool
    ) -> Findings:
        """Return what the model allows with a call's images, and run a check if necessary.

        The ranks of a sharded model must check together, although only some may have images. So in
        each call they ask each other for images, until they have checked the first that any has.

        Args:
            text: What the model allows in the same call without images.
        """
        if self._backbone.image_format is None or not (images or is_sharded):
            return text
        with one_check_at_a_time:
            known = self._with_images.setdefault(self._backbone.circumstances(call), {})
            is_new = not known if is_sharded else images and images.kind not in known
            examples = images.examples() if images and is_new else None
            for group in sharding_groups(self._backbone.module) if is_sharded and is_new else ():
                examples = next(filter(None, _distributed.gather(examples, group)), None)
            if examples:
                check = BackboneCheck(self._backbone, call)
                known[examples.kind] = check.findings_with_images(examples, text)
        if images is None:
            return text
        return known.get(images.kind, Findings("was checked with other inputs for its images"))

    def capacity(self, call: BackboneCall, needed: int, is_sharded: bool) -> int:
        """Return how many tokens of samples a call's packed row may have.

        If no row with the ``needed`` tokens has been checked yet, this checks one. A sharded model
        is checked only once, because the other ranks could not know that a later check had begun.
        """
        rows, width = call.tokens.shape[:2]
        # A packed row may end in one padding token for each row, and one for the highest position.
        padding = rows + 1
        with one_check_at_a_time:
            if max(needed + padding, width) > self._longest_row and self._may_check_longer:
                self._check_long_row(call, _HEADROOM * max(needed + padding, width), is_sharded)
        # From floor_scale on, Llama 4 scales its attention by a token's index in the row.
        floor_scale = getattr(self._backbone.config, "floor_scale", sys.maxsize)
        longest = min(self._longest_row, floor_scale - 1)
        return longest - padding if width <= longest else 0

    def _check_long_row(self, call: BackboneCall, tokens: int, is_sharded: bool) -> None:
        width = _HEADROOM * call.tokens.shape[1]
        found = BackboneCheck(self._backbone, call).long_row(tokens, width)
        self._may_check_longer = found.ignores_index and not is_sharded
        if found.ignores_index:
            self._longest_row = sys.maxsize if is_sharded else tokens
            if found.ignores_first_position:
                self._renumbering_width = max(self._renumbering_width, width)
