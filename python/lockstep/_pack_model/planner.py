"""Decides, for each call of a backbone, whether and how it is packed."""

import logging
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from lockstep import _distributed
from lockstep._model.cost import Cost
from lockstep._pack_model.arguments import Arguments, UnpackableError
from lockstep._pack_model.backbone import Backbone
from lockstep._pack_model.balancing import Offer, Share, balance_ranks, cost_of
from lockstep._pack_model.batch import CallersBatch
from lockstep._pack_model.check import Findings
from lockstep._pack_model.checked import Checked
from lockstep._pack_model.head import read_by_head
from lockstep._pack_model.packed import Numbered, PackedCall
from lockstep._pack_model.tree import Tree
from lockstep._upstream.sharding import is_sharded

# To pay for itself, packing must save a token of each sample, and a part of the batch's tokens. The
# part is larger for a narrow model, whose tokens cost less. It was measured on a CPU.
_LEAST_SAVED, _MOST_SAVED, _FEATURES_OF_OVERHEAD = 0.03, 0.16, 8

log = logging.getLogger("lockstep")


@dataclass(frozen=True)
class _Own:
    """How this rank would pack its own samples."""

    numbered: Numbered
    tree: Tree
    findings: Findings


class CallPlanner:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone, self._checked = backbone, Checked(backbone)
        self._cost = Cost.from_config(backbone.config, on_cpu=not torch.accelerator.is_available())
        narrowness = _FEATURES_OF_OVERHEAD / getattr(backbone.config, "hidden_size", 1)
        self._to_save = min(_LEAST_SAVED + narrowness, _MOST_SAVED)
        self._said: set[str] = set()

    def plan(
        self, call: Arguments, group: "dist.ProcessGroup | None", uses_cache: bool
    ) -> PackedCall | None:
        """Return the packed call, or None if the call is to run as it is."""
        sharded = _distributed.world() is not None and is_sharded(self._backbone.module)
        if not (sharded or group) and _is_nearly_full(call, self._to_save):
            return None
        try:
            own = self._plan_own(call, sharded, exchanges=group is not None)
            if uses_cache:
                raise UnpackableError("its caller uses the cache")
        except UnpackableError as error:
            self.explain(str(error))
            own = None
        share = self._share_of_ranks(call, own, sharded, group) if group else None
        if own is None or not (share or _pays(own.numbered.batch, own.tree, self._to_save)):
            return None
        return PackedCall(call, own.numbered, share or Share.own(own.tree))

    def explain(self, reason: str) -> None:
        self._say_once(f"a call of {self._backbone.name} runs unpacked, since {reason}")

    def _plan_own(self, call: Arguments, sharded: bool, exchanges: bool) -> _Own | None:
        """Return None if packing gains nothing, or if the model allows none."""
        try:
            batch = CallersBatch.of(call)
        except UnpackableError:
            if sharded:  # The other ranks' calls may be fit, and those ranks then run the checks.
                self._findings(call, call.tokens.shape[:2].numel(), sharded, exchanges)
            raise
        tree = Tree.of(Numbered.of(batch, from_zero=True).samples, call.packs_ids)
        if not (sharded or exchanges or _pays(batch, tree, self._to_save)):
            return None
        findings = self._findings(call, tree.size, sharded, exchanges)
        if findings.fault:
            return None

        numbered = self._number(call, batch, findings)
        if findings.is_random or batch.last_left_padding.size:  # either of which may share less
            tree = Tree.of(numbered.samples, call.packs_ids, findings.is_random)
        if self._checked.room(call, tree.size, sharded) < tree.size:
            raise UnpackableError("a token's place in a row this long changes its outputs")
        return _Own(numbered, tree, findings)

    def _findings(self, call: Arguments, tokens: int, sharded: bool, exchanges: bool) -> Findings:
        """Run any checks that a call needs. On a sharded model, all ranks run the same ones."""
        backbone = self._backbone
        if call.options.get("output_attentions", backbone.config.output_attentions):
            raise UnpackableError("it returns attention weights")
        if backbone.has_arguments_by_row():
            raise UnpackableError("its adapter has arguments for each row")
        findings = self._checked.findings(call, exchanges, sharded)
        if findings.fault and _distributed.is_first():
            self._say_once(f"{backbone.name} runs unpacked, since it {findings.fault}")
        if findings.runs and (sharded or not findings.fault):
            self._checked.room(call, tokens, sharded)
        return findings

    def _number(self, call: Arguments, batch: CallersBatch, findings: Findings) -> Numbered:
        """Give the tokens the positions at which they have the plain call's outputs."""
        for name in set(call.token_types).difference(findings.token_types):
            raise UnpackableError(f"it has {name}, which the call that was checked had not")
        if batch.last_left_padding.size and not (
            findings.counts_from_zero or findings.counts_columns
        ):
            raise UnpackableError("it is padded on the left, which changes this model's outputs")
        # Counting from zero lets samples share a prefix although their padding differs.
        may_shift = batch.real.shape[1] <= self._checked.width or not findings.counts_columns
        from_zero = findings.counts_from_zero and may_shift
        keeps_farthest = self._backbone.computes_positions
        numbered = Numbered.of(batch, from_zero, findings.left_padding, keeps_farthest)
        if (
            read_by_head(call, self._backbone.name, self._backbone.config) & numbered.skipped
        ).any():
            raise UnpackableError("its labels or its head read the outputs at padding")
        return numbered

    def _share_of_ranks(
        self, call: Arguments, own: _Own | None, sharded: bool, group: dist.ProcessGroup
    ) -> Share | None:
        offer, backbone = None, self._backbone
        if own and own.findings.exchanges and call.packs_ids:
            offer = Offer(
                (
                    call.kind,
                    torch.is_grad_enabled(),
                    backbone.module.training,
                    backbone.active_adapters(),
                ),
                [sample.astype(np.int32) for sample in own.numbered.samples],
                cost_of(own.tree, self._cost),
                self._checked.room(call, 0, sharded),
                own.findings.is_random,
            )

        def has_room(tokens: int) -> bool:
            return tokens <= self._checked.room(call, tokens, sharded)

        return balance_ranks(offer, _distributed.exchange_group(group), self._cost, has_room)

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            log.warning("lockstep: %s", line)


def _pays(batch: CallersBatch, tree: Tree, to_save: float) -> bool:
    """A batch that is packed already always gains, since its attention then skips other samples."""
    least = to_save * batch.real.size + len(tree.samples)
    return batch.is_packed or batch.real.size - tree.size >= least


def _is_nearly_full(call: Arguments, to_save: float) -> bool:
    """Recognize, in a few operations, most batches that packing cannot make smaller."""
    given, (rows, width) = call.given, call.tokens.shape[:2]
    if given.keys() & {"position_ids", "cu_seq_lens_q"} or not call.packs_ids:
        return False
    least = int(to_save * width) + 1  # that each row would have to save
    if (mask := given.get("attention_mask")) is not None:
        if not (isinstance(mask, torch.Tensor) and mask.shape == (rows, width)):
            return False
        real = mask.cpu().long().numpy()
        if real.max() > 1 or not real[:, 0].all() or real.size - real.sum() >= rows * least:
            return False
    return len(set(map(bytes, call.tokens[:, : least // 2 + 1].cpu().numpy()))) == rows
