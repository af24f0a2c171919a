"""TRL's RewardTrainer, with the same steps on packed batches."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.modeling_outputs import SequenceClassifierOutput
from trl.trainer.reward_trainer import RewardTrainer

from lockstep._data.step import assign_samples
from lockstep._errors import InexactError
from lockstep._integrations.steps.calls import ModelCall, Role, unpackable
from lockstep._integrations.steps.heads import Batch, Head, Row
from lockstep._integrations.steps.samples import REWARD, SAMPLE_COLUMN, Scores
from lockstep._integrations.steps.trainer import PackedStepTrainer
from lockstep._integrations.trl.losses import TRLLoss
from lockstep._model.cost import Cost
from lockstep._model.segments import Indices
from lockstep._model.sizes import BatchSizes
from lockstep._pack_model import hooks_for


class _RewardHead(Head):
    """A classifier's head, which gives each sample one score.

    Such a head takes each row of its batch for one sample. The planned batches are therefore padded
    again, and ``pack_model``'s hooks pack them beneath the head.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._hooks, self._pad_token = hooks_for(self._model), self._model.config.pad_token_id
        self._is_packed = bool(self._hooks and not self._hooks.obstacle)

    def describe(self, role: Role, arguments: Mapping[str, Any]) -> ModelCall:
        # RewardTrainer also passes the model its own column of margins, which no model reads.
        call = self._describe(role, {**arguments, "margin": None})
        if len(call.lengths) != call.shape[0] or call.is_left_padded:
            raise unpackable("a row of a micro-batch is not one sample that is padded on the right")
        padding = arguments["input_ids"][arguments["attention_mask"] == 0]
        if self._pad_token is None or (padding != self._pad_token).any():
            raise InexactError(
                "the padding is not the pad_token_id by which the head finds its end"
            )
        return call

    def zeros(self, call: ModelCall) -> Scores:
        labels = self._model.core.config.num_labels
        return {REWARD: torch.zeros(len(call.lengths), labels, device=self._device)}

    def output(self, call: ModelCall, scores: Scores, arguments: Mapping[str, Any]) -> Any:
        rewards: Any = scores[REWARD]
        return SequenceClassifierOutput(logits=rewards)

    def pack(
        self, rows: list[Row], sizes: BatchSizes, groups: Indices | None, **options: Any
    ) -> list[Batch]:
        args = self._trainer.args
        by_rank = assign_samples(
            [row["input_ids"] for row in rows],
            groups,
            sizes,
            Cost._default_for(self._model.config),
            args.world_size,
            layout="packed" if self._is_packed else "padded",
        )
        return [
            self.collate([rows[n] for n in samples]) | {"is_filler": is_filler, "tokens": tokens}
            for samples, tokens, is_filler in by_rank[args.process_index]
        ]

    def collate(self, rows: list[Row]) -> Batch:
        samples = [torch.from_numpy(row["input_ids"].astype(np.int64)) for row in rows]
        tokens = nn.utils.rnn.pad_sequence(samples, True, self._pad_token)
        mask = nn.utils.rnn.pad_sequence([torch.ones_like(sample) for sample in samples], True)
        return {
            "input_ids": tokens.to(self._device),
            "attention_mask": mask.to(self._device),
            SAMPLE_COLUMN: torch.tensor([row[SAMPLE_COLUMN] for row in rows]),
            "is_filler": False,
        }

    def score(self, model: Any, call: ModelCall, batch: Batch, by_label: Scores) -> Scores:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        with self.scoring_together():
            rewards = model(**inputs, use_cache=False).logits.float().to(self._device)
        return {REWARD: rewards[:0] if batch["is_filler"] else rewards}

    def scoring_together(self) -> contextlib.AbstractContextManager[Any]:
        return self._hooks.install() if self._hooks else contextlib.nullcontext()

    def computed_tokens(self, batch: Batch) -> int:
        return int(batch["tokens"])


class _RewardLoss(TRLLoss):
    classes = (RewardTrainer,)
    compares_pairs = True

    def obstacle(self) -> None:
        return None

    def new_head(self) -> Head:
        return _RewardHead(self.trainer)


class PackedRewardTrainer(RewardTrainer, PackedStepTrainer):
    """A ``trl.RewardTrainer`` that takes the same steps with less computation.

    Each pair's prompt is computed once. The keywords ``max_tokens`` and ``memory`` are those of
    ``PackedDPOTrainer``, and all other arguments are TRL's.
    """

    _loss_class = _RewardLoss

    def __init__(
        self,
        *args: Any,
        max_tokens: int | None = None,
        memory: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_up_steps(max_tokens, memory)
