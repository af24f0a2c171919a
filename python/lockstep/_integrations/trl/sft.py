"""What TRL's SFTTrainer needs beyond being a Trainer."""

import contextlib
import copy
import dataclasses
import logging
import sys
from collections.abc import Iterator
from typing import Any

from lockstep import Targets
from lockstep._integrations.trl.head import head_on_targets

# Columns that TRL would leave whole when it cuts the tokens that they belong to.
_BY_TOKEN = {"attention_mask", "position_ids", "token_type_ids"}

log = logging.getLogger("lockstep")


class SFTSupport:
    """Keeps SFTConfig's default ``max_length``, which is for padded batches, from cutting rows.

    A limit that the user chose is left to TRL, as is that of a trainer with a loss of its own,
    which may run TRL's padded batches.
    """

    model: Any
    packing_kwargs: dict[str, Any]
    _total_train_tokens: int
    _metrics: dict[str, Any]
    _keeps_sft_limit = _lifted_limit = False

    def _is_sft(self) -> bool:
        module = sys.modules.get("trl.trainer.sft_trainer")
        return module is not None and isinstance(self, module.SFTTrainer)

    def _sft_tokens(self) -> int:
        """Return the count that SFTTrainer logs as ``num_tokens``."""
        return self._total_train_tokens if self._is_sft() else 0

    def _set_sft_tokens(self, count: int) -> None:
        if self._is_sft():
            self._total_train_tokens, self._metrics["train"]["num_tokens"] = count, [count]

    @contextlib.contextmanager
    def _with_sft_targets(
        self, inputs: dict[str, Any], targets: Targets | None
    ) -> Iterator[dict[str, Any]]:
        """Tell SFTTrainer's own head what the tokens of shared or cut samples predict."""
        if not (targets and self._is_sft()):
            yield inputs
            return
        with head_on_targets(self.model, targets, inputs["input_ids"].shape[1]) as labels:
            yield {**inputs, "shift_labels": labels}

    def _check_sft_hook(self) -> None:
        if self._is_sft() and not hasattr(super(), "_prepare_dataset"):
            raise RuntimeError(
                "this release of TRL has no SFTTrainer._prepare_dataset, so PackedTrainer cannot "
                "keep it from cutting samples\nhint: upgrade lockstep-torch, or install TRL 1.20"
            )

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, *others: Any, **named: Any
    ) -> Any:
        prepare = super()._prepare_dataset  # type: ignore[misc]
        for_training = named.get("dataset_name", others and others[-1]) == "train"
        if not (self._is_sft() and for_training) or args.packing or args.max_length is None:
            return prepare(dataset, processing_class, args, *others, **named)

        (default,) = (f.default for f in dataclasses.fields(args) if f.name == "max_length")
        chosen = self._keeps_sft_limit or self.packing_kwargs.get("max_length") == default
        if args.max_length == default and not chosen:
            args, self._lifted_limit = copy.copy(args), True
            args.max_length = None
            if args.process_index == 0:
                log.warning(
                    f"lockstep: training rows are not cut at {default:,} tokens, since that is "
                    "SFTConfig's default max_length for padded batches; to cut them there, pass "
                    f"packing_kwargs={{'max_length': {default}}}"
                )
        elif names := sorted(_BY_TOKEN.intersection(dataset.column_names or ())):
            keeps_end = getattr(args, "truncation_mode", None) == "keep_end"
            kept = slice(-args.max_length, None) if keeps_end else slice(args.max_length)
            dataset = dataset.map(lambda row: {name: row[name][kept] for name in names})
        return prepare(dataset, processing_class, args, *others, **named)

    def _with_sft_defaults(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Complete the loader's arguments."""
        if not getattr(self, "completion_only_loss", True):
            kwargs["ignore_columns"] = [*kwargs.get("ignore_columns", ()), "completion_mask"]
        has_groups = kwargs.get("groups") is not None or kwargs.get("group_size")  # never truncated
        if self._lifted_limit and not has_groups:  # A long row was no error in TRL either.
            kwargs.setdefault("too_long", "truncate")
        return kwargs
