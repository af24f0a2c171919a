"""TRL's DPOTrainer, with each pair's prompt computed once."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc
from accelerate import Accelerator
from datasets import Dataset
from trl.trainer import dpo_trainer
from trl.trainer.dpo_trainer import DPOTrainer
from trl.trainer.utils import use_adapter

from lockstep._integrations.setting import setting
from lockstep._integrations.trl.trainers.replay import ReplayingTrainer
from lockstep._integrations.trl.trainers.scores import Call, Samples, Scores
from lockstep._integrations.trl.trainers.stand_in import record


class PackedDPOTrainer(DPOTrainer, ReplayingTrainer):
    """A DPOTrainer that takes the same steps, on packed and balanced batches with shared prompts.

    Args:
        ref_model: As for TRL, but it may be offloaded.
        max_tokens: The most tokens that a rank computes at once. A step still has the pairs that
            ``per_device_train_batch_size`` and ``gradient_accumulation_steps`` give it.
        packing_kwargs: Further arguments of ``pack_step``, such as ``context_parallel``.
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
        with _leaving_in_place(ref_model):
            super().__init__(model, ref_model, *args, **kwargs)
        self._configure(max_tokens, {"share_prefixes": True, **(packing_kwargs or {})})
        for name in {"aot", "aot_unpaired"}.intersection(self.loss_types):
            self._refuse(True, f"loss_type={name!r}", "it sorts the pairs of a padded batch")
        self._refuse(
            self.packing_kwargs.get("divide_groups"), "divide_groups", "a pair has one loss"
        )
        self._refuse(self._is_vision_dataset, "images", "they cannot be packed")
        self._tried_longest = not isinstance(self.train_dataset, Dataset)

    def _pack(self, samples: Samples) -> list[dict[str, Any]]:
        try:
            if not self._tried_longest:  # or a pair that does not fit would end the run much later
                pairs = _longest_pairs(self.train_dataset, self.args.max_length)
                # Beside the first step's samples, so that one check serves the whole run.
                super()._pack(Samples([*samples.calls, record(self, self.data_collator(pairs))]))
                self._tried_longest = True
            return super()._pack(samples)
        except ValueError as error:
            if not (found := re.match(r"(.*)a group (of .* exceeds [^(\n]*\w)", str(error))):
                raise
            raise ValueError(
                f"{found[1]}a pair {found[2]}\n"
                "hint: raise max_tokens, lower DPOConfig's max_length, or on several ranks pass "
                "packing_kwargs={'context_parallel': True}"
            ) from None

    def _group(self, call: Call, number: int, line: int) -> object:
        return number, line % (len(call.input_ids) // 2)  # the chosen come first, then the rejected

    def _score_reference(self, samples: Samples, batches: list[dict[str, Any]]) -> list[Scores]:
        if self.precompute_ref_logps:
            return super()._score_reference(samples, batches)
        if self.ref_model is not None:
            return self._score_frozen(self.ref_model, samples, batches)
        model = self.accelerator.unwrap_model(self.model)
        with use_adapter(model, adapter_name="ref" if "ref" in model.peft_config else None):
            return self._score_frozen(self.model, samples, batches)


def _longest_pairs(dataset: Any, max_length: int | None) -> list[dict[str, Any]]:
    """Return the pairs that take the most room when shared, when packed and when padded."""
    table = dataset.with_format("arrow")
    prompt, *answers = (
        np.concatenate(
            [pc.list_value_length(b[name]) for b in table.select_columns(name).iter(4096)]
        )
        for name in ("prompt_ids", "chosen_ids", "rejected_ids")
    )
    sides = np.minimum(prompt + np.stack(answers), max_length or np.inf)
    sizes = sides.sum(0) - np.minimum(prompt, sides.min(0)), sides.sum(0), sides.max(0)
    return [dataset[row] for row in sorted({int(size.argmax()) for size in sizes})]


@contextlib.contextmanager
def _leaving_in_place(reference: Any) -> Iterator[None]:
    """Keep TRL from moving or sharding a reference model that is offloaded."""
    if not hasattr(reference, "offload_stats"):
        yield
        return
    prepare = Accelerator.prepare_model

    def prepare_others(accelerator: Accelerator, model: Any, *args: Any, **kwargs: Any) -> Any:
        return model if model is reference else prepare(accelerator, model, *args, **kwargs)

    def keep(model: Any, _: Accelerator) -> Any:
        return model

    with (
        setting(Accelerator, prepare_model=prepare_others),
        setting(dpo_trainer, prepare_fsdp=keep, prepare_deepspeed=keep),
    ):
        yield
