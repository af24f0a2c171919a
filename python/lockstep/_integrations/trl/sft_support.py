"""What PackedTrainer needs to know when it is combined with TRL's SFTTrainer."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from lockstep import Targets
from lockstep._integrations.transformers.subclasses import SubclassSupport
from lockstep._integrations.trl.head import head_on_targets
from lockstep._integrations.trl.sft import SFTLoss
from lockstep._upstream.trl import sft as upstream

# Columns with a value for each token, which TRL leaves whole when it truncates the tokens.
_PER_TOKEN_COLUMNS = {"attention_mask", "position_ids", "token_type_ids"}

log = logging.getLogger("lockstep")


class SFTSupport(SubclassSupport):
    """Adapts SFTTrainer's truncation, fused head and token count to the loader's batches.

    SFTConfig's default ``max_length`` exists to bound the size of a padded batch, so it is not
    applied to the training rows. A limit that the user chose is left to TRL. So is the default, for
    a trainer that may end up on TRL's padded batches.
    """

    loss = SFTLoss
    counters = (upstream.TOKEN_COUNTER,)

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._may_use_own_batches = self._lifted_max_length = False

    def constructing(self, may_use_own_batches: bool) -> AbstractContextManager[None]:
        self._may_use_own_batches = may_use_own_batches
        return upstream.changing_the_training_data(self.trainer, self._adjust_truncation)

    def _adjust_truncation(self, dataset: Any, config: Any) -> tuple[Any, Any]:
        """Return the training dataset and the config that TRL should tokenize it with."""
        if config.packing or config.max_length is None:
            return dataset, config
        (default,) = (f.default for f in dataclasses.fields(config) if f.name == "max_length")
        wants_default = self.trainer.packing_kwargs.get("max_length") == default
        if config.max_length != default or wants_default or self._may_use_own_batches:
            return _truncate_per_token_columns(dataset, config), config

        self._lifted_max_length = True
        if config.process_index == 0:
            log.warning(
                f"lockstep: training rows are not cut at {default:,} tokens, since that is "
                "SFTConfig's default max_length for padded batches; to cut them there, pass "
                f"packing_kwargs={{'max_length': {default}}}"
            )
        unlimited = copy.copy(config)
        unlimited.max_length = None
        return dataset, unlimited

    def tokenizes_in_collator(self) -> bool:
        trainer = self.trainer
        if not upstream.has_images(trainer) or "lengths" in trainer.packing_kwargs:
            return False
        return "input_ids" not in next(iter(trainer.train_dataset))

    def loader_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if not upstream.trains_on_completions_only(self.trainer):
            ignored = [*arguments.get("ignore_columns", ()), "completion_mask"]
            arguments = {**arguments, "ignore_columns": ignored}
        # A long row was no error in TRL, so it is none here. But groups cannot be truncated.
        has_groups = arguments.get("groups") is not None or arguments.get("group_size")
        if self._lifted_max_length and not has_groups:
            return {"too_long": "truncate", **arguments}
        return arguments

    @contextlib.contextmanager
    def inputs_for_targets(
        self, inputs: dict[str, Any], targets: Targets
    ) -> Iterator[dict[str, Any]]:
        with head_on_targets(self.trainer.model, targets, inputs["input_ids"].shape[1]) as labels:
            yield {**inputs, "shift_labels": labels}

    def logged_tokens(self) -> int:
        return upstream.logged_tokens(self.trainer)

    def set_logged_tokens(self, count: int) -> None:
        upstream.set_logged_tokens(self.trainer, count)


def _truncate_per_token_columns(dataset: Any, config: Any) -> Any:
    """Truncate the columns that TRL would otherwise leave longer than their row's tokens."""
    names = sorted(_PER_TOKEN_COLUMNS.intersection(dataset.column_names or ()))
    if not names:
        return dataset
    # A release of TRL that lacks this option always keeps the start.
    keeps_end = getattr(config, "truncation_mode", None) == "keep_end"
    kept = slice(-config.max_length, None) if keeps_end else slice(config.max_length)
    return dataset.map(lambda row: {name: row[name][kept] for name in names})
