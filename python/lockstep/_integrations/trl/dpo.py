"""TRL's DPOTrainer, with each pair's prompt computed once."""

import contextlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from trl.trainer.dpo_trainer import DPOTrainer

from lockstep._errors import InputError, TooLongError
from lockstep._integrations.trl.loss import record_model_call
from lockstep._integrations.trl.scores import ModelCall, SampleIndex, Samples, Scores
from lockstep._integrations.trl.step_trainer import Batch, PackedStepTrainer
from lockstep._upstream.trl import dpo as upstream

_ROWS_PER_READ = 4096  # This only bounds the memory that counting a dataset's tokens takes.


class PackedDPOTrainer(DPOTrainer, PackedStepTrainer):
    """A ``trl.DPOTrainer`` that takes the same steps with less computation.

    Each step holds the same pairs as in TRL, and gives the same update and metrics. The pairs of
    all ranks are packed into balanced batches, and each pair's prompt is computed once.

    Args:
        model: The model to train, or its name, as for ``DPOTrainer``.
        ref_model: The reference model, as for ``DPOTrainer``. It may also be offloaded.
        *args: Further arguments of ``DPOTrainer``.
        max_tokens: The most tokens that a rank computes at once. It sets the memory that is
            needed. ``per_device_train_batch_size`` and ``gradient_accumulation_steps`` still
            decide which pairs form a step.
        packing_kwargs: Further arguments of ``pack_step``, such as ``context_parallel``.
        **kwargs: Further arguments of ``DPOTrainer``.

    Raises:
        ValueError: If a setting cannot work on packed batches, such as ``loss_type="aot"``. The
            first step also raises it if the dataset's longest pair does not fit in ``max_tokens``.
        TypeError: If ``packing_kwargs`` has an argument that the trainer decides itself.
    """

    args: Any

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        *args: Any,
        max_tokens: int,
        packing_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        with contextlib.ExitStack() as patches:
            if hasattr(ref_model, "offload_stats"):  # An offloaded model must stay where it is.
                patches.enter_context(upstream.leaving_reference_in_place(ref_model))
            super().__init__(model, ref_model, *args, **kwargs)
        self._set_up_packing(max_tokens, {"share_prefixes": True, **(packing_kwargs or {})})
        for name in self.args.loss_type:
            if name in ("aot", "aot_unpaired"):
                reason = "it sorts the pairs of a padded batch"
                raise self._unsupported(f"loss_type={name!r}", reason)
        if self.packing_kwargs.get("divide_groups"):
            raise self._unsupported("divide_groups", "a pair has one loss")
        if upstream.has_images(self):
            raise self._unsupported("images", "they cannot be packed")
        # The longest pairs of a stream cannot be found in advance.
        self._must_try_longest_pairs = isinstance(self.train_dataset, Dataset)

    def _group_key(self, call: ModelCall, index: SampleIndex) -> Hashable:
        # A micro-batch has all chosen completions first, and then the rejected ones in that order.
        pairs = len(call.input_ids) // 2
        return index.call, index.row % pairs

    def _pack(self, samples: Samples) -> list[Batch]:
        try:
            if self._must_try_longest_pairs:
                self._try_longest_pairs(samples)
            return super()._pack(samples)
        except TooLongError as error:
            if not error.is_group:
                raise
            raise InputError(
                f"a pair of {error.tokens:,} tokens exceeds the budget of {error.limit:,}",
                "raise max_tokens, lower DPOConfig's max_length, or on several ranks pass "
                "packing_kwargs={'context_parallel': True}",
                ["max_tokens", "context_parallel"],
            ) from error

    def _try_longest_pairs(self, first_step: Samples) -> None:
        """Pack the dataset's longest pairs now, so that a pair which does not fit fails early.

        They are packed together with the first step, so one check of the model serves the run.
        """
        pairs = self.data_collator(_longest_pairs(self.train_dataset, self.args.max_length))
        super()._pack(Samples([*first_step.calls, record_model_call(self, pairs)]))
        self._must_try_longest_pairs = False

    def _reference_scores(self, samples: Samples, batches: list[Batch]) -> list[Scores]:
        if self.args.precompute_ref_log_probs:
            return super()._reference_scores(samples, batches)
        if self.ref_model is not None:
            return self._score_without_gradients(self.ref_model, samples, batches)
        with upstream.reference_adapter(self.accelerator.unwrap_model(self.model)):
            return self._score_without_gradients(self.model, samples, batches)


def _longest_pairs(dataset: Any, max_length: int | None) -> list[dict[str, Any]]:
    """Return the pair that takes the most tokens in each of the layouts that may be chosen."""
    prompts = _token_counts(dataset, "prompt_ids")
    completions = np.stack([_token_counts(dataset, f"{n}_ids") for n in ("chosen", "rejected")])
    samples = np.minimum(prompts + completions, max_length or np.inf)
    packed, padded = samples.sum(0), samples.max(0)
    with_shared_prompt = packed - np.minimum(prompts, samples.min(0))
    rows = {int(sizes.argmax()) for sizes in (with_shared_prompt, packed, padded)}
    return [dataset[row] for row in sorted(rows)]


def _token_counts(dataset: Any, column: str) -> Any:
    tables = dataset.with_format("arrow").select_columns(column).iter(_ROWS_PER_READ)
    return np.concatenate([pc.list_value_length(table[column]) for table in tables])
