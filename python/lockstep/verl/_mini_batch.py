"""One rank's part of a mini-batch: its samples, and verl's loss as a function of their scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils
from verl.workers.engine.utils import postprocess_batch_func, prepare_micro_batches
from verl.workers.utils.padding import no_padding_2_padding

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Sample:
    """One row of verl's data.

    Attributes:
        tokens: The token ids up to the last label. A sample without labels has none.
        is_scored: For each token of verl's row, whether the next token is a label.
    """

    tokens: Tensor
    is_scored: Tensor

    @property
    def label_count(self) -> int:
        return int(self.is_scored.sum())

    def tokens_and_labels(self) -> Tensor:
        """Return the token and the label at each index, in the shape [tokens, 2]."""
        is_label = torch.cat([self.is_scored.new_zeros(1), self.is_scored])[: len(self.tokens)]
        return torch.stack([self.tokens, self.tokens.where(is_label, IGNORE_INDEX)], dim=1).int()


@dataclass(frozen=True)
class MicroBatch:
    """Some rows of verl's data, and their numbers in this rank's part of the mini-batch."""

    data: Any
    rows: list[int]


class MiniBatch:
    """This rank's part of a mini-batch. All ranks must make theirs together.

    Args:
        data: The ``TensorDict`` that verl gives its engine.
        is_for_loss: Whether the model's outputs are read by nothing but the loss function.

    Attributes:
        micro_batches: The micro-batches that stock verl would run on this rank.
        samples: The sample in each row of ``data``.
    """

    def __init__(self, data: Any, group: Any, is_for_loss: bool) -> None:
        self._data = data
        parts, self._indices = prepare_micro_batches(data, group, same_micro_num_in_dp=True)
        numbers = self._indices or torch.arange(len(data)).view(len(parts), -1).tolist()
        self.micro_batches = [MicroBatch(*pair) for pair in zip(parts, numbers, strict=True)]
        samples = chain.from_iterable(_samples_in(part, is_for_loss) for part in parts)
        by_row = dict(zip(chain.from_iterable(numbers), samples, strict=True))
        self.samples = [by_row[row] for row in range(len(data))]

    @property
    def max_tokens(self) -> int:
        """The most tokens that stock verl might compute at once on this rank."""
        if self._indices is not None:
            return int(self._data["max_token_len_per_gpu"])
        return max(len(each.data["input_ids"].values()) for each in self.micro_batches)

    def select(self, rows: list[int]) -> MicroBatch:
        """Return a micro-batch of any of this rank's rows."""
        return MicroBatch(tensordict_utils.index_select_tensor_dict(self._data, rows), rows)

    def combine(self, outputs: list[dict[str, Any]]) -> Any:
        """Turn the outputs of the micro-batches into what verl's engine returns."""
        return postprocess_batch_func(outputs, self._indices, self._data)


def _samples_in(micro_batch: Any, is_for_loss: bool) -> list[Sample]:
    tokens = micro_batch["input_ids"].values()
    lengths = micro_batch["input_ids"].offsets().diff().tolist()
    is_scored = _scored_tokens(micro_batch, is_for_loss)
    # verl pairs a row's last token with the first token of the next row. SFT trains on that pair
    # if the first token is not masked, as can happen with data.truncation=left.
    tokens, samples, start = torch.cat([tokens, tokens[:1]]), [], 0
    for own in is_scored.split(lengths):
        needed = int(own.nonzero()[-1]) + 2 if own.any() else 0
        samples.append(Sample(tokens[start : start + needed], own))
        start += len(own)
    return samples


def _scored_tokens(micro_batch: Any, is_for_loss: bool) -> Tensor:
    """Return, for the rows of a micro-batch end to end, which tokens' outputs verl reads."""
    offsets = micro_batch["input_ids"].offsets()
    count = int(offsets[-1])
    if "responses" in micro_batch:
        # verl's own function picks the responses' tokens. It pads with 0, so they count from 1.
        picked = no_padding_2_padding(torch.arange(1, count + 1), micro_batch).flatten()
        return torch.zeros(count + 1, dtype=torch.bool).index_fill(0, picked, True)[1:]
    mask = micro_batch["loss_mask"]
    if is_for_loss and mask.is_nested and torch.equal(mask.offsets(), offsets):
        is_label: Tensor = mask.values() != 0
        return is_label.roll(-1)
    return torch.ones(count, dtype=torch.bool)


@dataclass(frozen=True)
class Evaluation:
    """The result of the loss function on one micro-batch.

    Attributes:
        output: The model's outputs, the loss and the metrics, as verl's engine reports them.
        gradients: The gradient of each sample's scores, if gradients are enabled.
        reads_other_tokens: Whether the loss has a gradient at a token that was not scored.
    """

    output: dict[str, Any]
    gradients: list[Tensor]
    reads_other_tokens: bool


@dataclass(frozen=True)
class Loss:
    """verl's loss function, applied to scores that have been computed already.

    Attributes:
        compute: Takes the model's outputs and their data, and returns the loss and the metrics.
        scale: Applies the loss scaling that training in float16 needs.
        fields: verl's name for each column of the scores.
    """

    compute: Callable[[dict[str, Tensor], Any], tuple[Tensor, dict[str, Any]]]
    scale: Callable[[Tensor], Tensor]
    fields: Sequence[str]
    samples: Sequence[Sample]
    device: torch.device

    def evaluate(
        self, micro_batch: MicroBatch, scores: Sequence[Tensor], disturbs: bool = False
    ) -> Evaluation:
        """Compute the loss, given the scores of each sample in the shape [labels, fields].

        Args:
            disturbs: Whether the tokens that were not scored get made-up scores in place of zeros.
        """
        is_scored = torch.cat([self.samples[row].is_scored for row in micro_batch.rows])
        known = torch.cat([scores[row] for row in micro_batch.rows])
        by_token = known.new_zeros(len(is_scored), len(self.fields))
        if disturbs:
            by_token += torch.arange(len(by_token)).cos()[:, None] - 2
        by_token[is_scored] = known
        by_token.requires_grad_(torch.is_grad_enabled())

        data = micro_batch.data.to(self.device)
        offsets, columns = data["input_ids"].offsets(), by_token.to(self.device).t().contiguous()

        def model_output(columns: Tensor) -> dict[str, Tensor]:
            nested = (torch.nested.nested_tensor_from_jagged(each, offsets) for each in columns)
            return dict(zip(self.fields, nested, strict=True))

        loss, metrics = self.compute(model_output(columns), data)
        output = {"loss": loss.item(), "metrics": metrics}
        output["model_output"] = model_output(columns.detach())
        if not by_token.requires_grad:
            return Evaluation(output, [], False)
        (gradient,) = torch.autograd.grad(self.scale(loss), by_token)
        by_sample = gradient[is_scored].split([len(scores[row]) for row in micro_batch.rows])
        return Evaluation(output, list(by_sample), bool(gradient[~is_scored].nan_to_num().any()))
