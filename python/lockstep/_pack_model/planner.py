"""Decides, for each call of a backbone, whether and how the call is packed."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist

from lockstep import _distributed
from lockstep._model.cost import Cost
from lockstep._model.skipping.check import checked_last_layer, returns_only_last_states
from lockstep._pack_model.arguments import BackboneCall, UnpackableError, cannot_be_packed
from lockstep._pack_model.backbone import Backbone
from lockstep._pack_model.balancing import Offer, Share, balance_ranks
from lockstep._pack_model.batch import CallersBatch, Flags
from lockstep._pack_model.check import Findings
from lockstep._pack_model.check_cache import CheckCache
from lockstep._pack_model.head import read_by_head, reads_only_at_labels
from lockstep._pack_model.images import CallsImages
from lockstep._pack_model.packed import PackedCall
from lockstep._pack_model.positions import PositionedBatch
from lockstep._pack_model.tree import PrefixTree
from lockstep._upstream.peft import active_adapters, passes_arguments_by_row
from lockstep._upstream.sharding import is_sharded

# Packing pays for its overhead if it saves one token for each sample, plus a fraction of the
# batch's tokens. That fraction is _BASE_SAVING + _OVERHEAD_FEATURES / hidden_size, up to
# _HIGHEST_SAVING, because the tokens of a narrow model cost less. These were measured on a CPU.
_BASE_SAVING, _HIGHEST_SAVING, _OVERHEAD_FEATURES = 0.03, 0.16, 8

log = logging.getLogger("lockstep")


@dataclass(frozen=True)
class _LocalPlan:
    """How this rank would pack its own samples, without any exchange."""

    positioned: PositionedBatch
    tree: PrefixTree
    findings: Findings


class CallPlanner:
    """Plans the calls of one backbone, and logs once each reason why a call is not packed.

    Attributes:
        fallback: Whether a call that cannot be packed runs unpacked. Otherwise it is an error.
    """

    def __init__(self, backbone: Backbone) -> None:
        self.fallback = True
        self._backbone, self._checks = backbone, CheckCache(backbone)
        self._cost = Cost._default_for(backbone.config)
        overhead = _OVERHEAD_FEATURES / getattr(backbone.config, "hidden_size", 1)
        self._needed_saving = min(_BASE_SAVING + overhead, _HIGHEST_SAVING)
        self._logged: set[str] = set()

    def plan(
        self, call: BackboneCall, group: "dist.ProcessGroup | None", uses_cache: bool
    ) -> PackedCall | None:
        """Return the packed call, or None if the call is to run unpacked.

        Args:
            group: The ranks that exchange samples. All of them must call this method together.
            uses_cache: Whether the caller is expected to use the cache that the call returns.
        """
        sharded = _distributed.world() is not None and is_sharded(self._backbone.module)
        is_read = self._only_read(call)
        if (
            not (sharded or group)
            and is_read is None
            and _is_nearly_full(call, self._needed_saving)
        ):
            return None
        try:
            local = self._plan_locally(call, is_read, sharded, exchanges=group is not None)
            if uses_cache:
                raise UnpackableError("its caller uses the cache")
        except UnpackableError as error:
            self.explain(str(error))
            local = None
        share = self._balance(call, local, sharded, group) if group else None
        if local is None or not (share or self._pays(local.positioned.batch, local.tree)):
            return None
        return PackedCall(call, local.positioned, share or Share.own(local.tree), is_read)

    def explain(self, reason: str) -> None:
        """Log once why a call runs unpacked, or raise an error if ``fallback`` is false."""
        self._fall_back(f"a call of {self._backbone.name}", reason)

    def _only_read(self, call: BackboneCall) -> Flags | None:
        """Return the only tokens whose outputs the caller can see, or None if it can see all."""
        if not self._may_skip(call):
            return None
        return read_by_head(call, self._backbone.name, self._backbone.config)

    def _may_skip(self, call: BackboneCall) -> bool:
        module = self._backbone.module
        return reads_only_at_labels(call) and returns_only_last_states(module, call.options)

    def _plan_locally(
        self, call: BackboneCall, is_read: Flags | None, sharded: bool, exchanges: bool
    ) -> _LocalPlan | None:
        """Plan this rank's samples. Return None if packing gains nothing or the model fails."""
        try:
            batch = CallersBatch.of(call)
        except UnpackableError:
            if sharded:  # Other ranks may be able to pack, and their checks need this rank.
                self._run_checks(call, None, call.tokens.shape[:2].numel(), sharded, exchanges)
            raise
        if is_read is not None:
            batch = batch.up_to(is_read)
        samples = PositionedBatch.of(batch, from_zero=True).samples
        tree = PrefixTree.of(samples, call.packs_ids, cost=self._cost)
        if not (sharded or exchanges or self._pays(batch, tree)):
            return None
        findings = self._run_checks(call, batch.images, tree.size, sharded, exchanges)
        if findings.fault:
            return None

        positioned = self._choose_positions(call, batch.with_image_positions(call), findings)
        # The first tree shares all that could be shared. In these cases it may share too much, or
        # lack the positions that the model gives to images.
        if findings.is_random or batch.last_left_padding.size or batch.images:
            tree = PrefixTree.of(positioned.samples, call.packs_ids, findings.is_random, self._cost)
        if self._checks.capacity(call, tree.size, sharded) < tree.size:
            raise UnpackableError("a token's index in a packed row this long changes its outputs")
        return _LocalPlan(positioned, tree, findings)

    def _run_checks(
        self,
        call: BackboneCall,
        images: CallsImages | None,
        tokens: int,
        sharded: bool,
        exchanges: bool,
    ) -> Findings:
        """Run any checks that a call needs. On a sharded model, all ranks run the same ones."""
        backbone = self._backbone
        if call.options.get("output_attentions", backbone.config.output_attentions):
            raise UnpackableError("it returns attention weights")
        if passes_arguments_by_row(backbone.module):
            raise UnpackableError("its adapter has arguments for each row")
        findings = self._checks.findings(call, exchanges, sharded)
        if findings.fault and (_distributed.is_first() or not self.fallback):
            self._fall_back(backbone.name, f"it {findings.fault}")
        if findings.runs and (sharded or not findings.fault):
            self._checks.capacity(call, tokens, sharded)
        if findings.runs and sharded and self._may_skip(call):
            checked_last_layer(backbone.module, call.given, call.tokens.device)
        if findings.runs and (sharded or not findings.fault):
            with_images = self._checks.findings_with_images(call, images, findings, sharded)
            if with_images.fault and not findings.fault:
                raise UnpackableError(f"the model {with_images.fault}")
            return replace(findings, is_random=with_images.is_random)
        return findings

    def _choose_positions(
        self, call: BackboneCall, batch: CallersBatch, findings: Findings
    ) -> PositionedBatch:
        """Give the tokens positions at which they have the outputs of the unpacked call."""
        backbone = self._backbone
        if unchecked := set(call.token_types).difference(findings.token_types):
            raise UnpackableError(f"it has {min(unchecked)}, which the checked call did not have")
        allows_left_padding = findings.counts_from_zero or findings.counts_from_column
        if batch.last_left_padding.size and not allows_left_padding:
            raise UnpackableError("it is padded on the left, which changes this model's outputs")
        # Counting from zero lets samples share a prefix although their left padding differs.
        is_checked = batch.is_real.shape[1] <= self._checks.renumbering_width
        positioned = PositionedBatch.of(
            batch,
            from_zero=findings.counts_from_zero and (is_checked or not findings.counts_from_column),
            computes_left_padding=findings.computes_left_padding,
            keeps_highest_position=backbone.takes_any_position,
        )
        if (read_by_head(call, backbone.name, backbone.config) & positioned.is_skipped).any():
            raise UnpackableError("its labels or its head read the outputs at padding")
        return positioned

    def _balance(
        self, call: BackboneCall, local: _LocalPlan | None, sharded: bool, group: dist.ProcessGroup
    ) -> Share | None:
        """Return this rank's share of all ranks' samples, or None if each rank keeps its own."""
        offer, module = None, self._backbone.module
        if local and local.findings.exchanges and call.packs_ids and not call.attachments:
            offer = Offer(
                (call.kind, torch.is_grad_enabled(), module.training, active_adapters(module)),
                [sample.astype(np.int32) for sample in local.positioned.samples],
                local.tree.cost(self._cost),
                self._checks.capacity(call, 0, sharded),
                local.findings.is_random,
            )

        def fits(tokens: int) -> bool:
            return tokens <= self._checks.capacity(call, tokens, sharded)

        return balance_ranks(offer, _distributed.exchange_group(group), self._cost, fits)

    def _pays(self, batch: CallersBatch, tree: PrefixTree) -> bool:
        """Report whether packing a batch saves more time than it takes.

        A batch that is packed already always gains, because its attention then skips other samples.
        """
        needed = self._needed_saving * batch.is_real.size + len(tree.samples)
        return batch.is_packed or batch.is_real.size - tree.size >= needed

    def _fall_back(self, what: str, reason: str) -> None:
        if not self.fallback:
            raise cannot_be_packed(what, reason)
        if (message := f"{what} runs unpacked, since {reason}") not in self._logged:
            self._logged.add(message)
            log.warning("lockstep: %s", message)


def _is_nearly_full(call: BackboneCall, needed_saving: float) -> bool:
    """Recognize, in a few operations, most batches that have too little to gain from packing."""
    given, (rows, width) = call.given, call.tokens.shape[:2]
    if given.keys() & {"position_ids", "cu_seq_lens_q"} or not call.packs_ids:
        return False
    needed_per_row = int(needed_saving * width) + 1
    if (given_mask := given.get("attention_mask")) is not None:
        if not (isinstance(given_mask, torch.Tensor) and given_mask.shape == (rows, width)):
            return False
        mask = given_mask.cpu().long().numpy()
        padding = mask.size - mask.sum()
        if mask.max() > 1 or not mask[:, 0].all() or padding >= rows * needed_per_row:
            return False
    beginnings = call.tokens[:, : needed_per_row // 2 + 1].cpu().numpy()
    return len(set(map(bytes, beginnings))) == rows
