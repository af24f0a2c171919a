"""The engines that take the place of verl's FSDP engines. A mini-batch goes through these stages:

1. ``_mini_batch`` has verl make its micro-batches, and finds the tokens whose outputs verl reads.
2. ``_rounds`` plans packed batches for the samples of all ranks.
3. ``_passes`` runs the model on those batches, and the loss on the micro-batches.

The model is under ``pack_model``, which shares the prefixes within each packed batch.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from verl.utils import tensordict_utils, torch_functional
from verl.utils.device import get_device_id, get_device_name
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead, FSDPEngineWithValueHead

import lockstep
from lockstep._upstream import verl as upstream
from lockstep.verl._mini_batch import IGNORE_INDEX, Loss, MiniBatch
from lockstep.verl._passes import Passes
from lockstep.verl._refusals import refusal, refuse_data, refuse_settings
from lockstep.verl._rounds import PackedRow, plan_rounds

# What verl may compute from each token's logits, beside the log-probability of the next token.
_STATISTICS = {
    "entropy": torch_functional.entropy_from_logits,
    "sum_pi_squared": torch_functional.calculate_sum_pi_squared_from_logits,
}
_LOWEST_TEMPERATURE = 1e-8  # verl raises a lower temperature to this one.

log = logging.getLogger("lockstep")


def replacement_for(stock: type, strategy: str) -> type:
    """Return the engine class that takes the place of the one that verl has chosen."""
    if stock is FSDPEngineWithLMHead:
        return PackedEngine
    if stock is FSDPEngineWithValueHead:
        return PackedValueEngine
    raise refusal(
        f"strategy={strategy} chooses {stock.__name__}, and not verl's own FSDP engine",
        "set strategy to fsdp or fsdp2 for the actor, the reference and the critic",
    )


class PackedEngine(FSDPEngineWithLMHead):  # type: ignore[misc]
    """The engine of an actor, of a reference model, and of SFT."""

    def __init__(self, model_config: Any, engine_config: Any, *args: Any, **kwargs: Any) -> None:
        refuse_settings(model_config, engine_config)
        super().__init__(model_config, engine_config, *args, **kwargs)
        on_cpu = get_device_name() == "cpu"
        self._cost = lockstep.Cost.from_config(model_config.hf_config, on_cpu=on_cpu)
        self._is_checked = self._loss_is_coupled = False

    def initialize(self) -> None:
        with upstream.without_model_patches():
            super().initialize()
        if hasattr(self.module, "v_head"):
            raise refusal("critic.model.path has no class for token classification in transformers")
        with _refusing_unpackable_model():
            lockstep.pack_model(self.module, fallback=False)
        self._is_checked = False

    def forward_backward_batch(
        self, data: Any, loss_function: Callable[..., Any] | None, forward_only: bool = False
    ) -> Any:
        option = partial(tensordict_utils.get_non_tensor_data, data)
        group, data = self.get_data_parallel_group(), self._with_counts(data)
        returns_outputs = option("return_model_output", False)
        mini_batch = MiniBatch(data, group, loss_function is not None and not returns_outputs)

        def refuse() -> None:
            refuse_data(data, self.model_config.hf_config)

        plan = plan_rounds(mini_batch.samples, mini_batch.max_tokens, self._cost, group, refuse)
        fields, score = self._fields(data), partial(self._score_row, data)
        if not self._is_checked:
            self._check_model(score, plan.longest)
        loss = Loss(
            compute=partial(self._compute_loss, loss_function),
            scale=self.scaler.scale if self.scaler else lambda loss: loss,
            fields=fields,
            samples=mini_batch.samples,
            device=torch.device(get_device_id()),
        )
        sync = partial(upstream.gradient_sync, self)
        passes = Passes(mini_batch, plan.rounds, loss, score, sync, group)
        if forward_only:
            return mini_batch.combine(passes.infer())

        # A loss over forced groups, such as pairs, may not even run on a part of a group.
        is_coupled = self._loss_is_coupled or option("force_group_size", 1) > 1
        outputs, self._loss_is_coupled = passes.update(is_coupled)
        if self._loss_is_coupled and not is_coupled and self.rank == 0:
            log.warning(
                "lockstep: each update has one more forward pass, since the loss gives a sample a "
                "gradient that depends on the other samples of its micro-batch"
            )
        for output in () if returns_outputs else outputs:
            del output["model_output"]
        return mini_batch.combine(outputs)

    def _with_counts(self, data: Any) -> Any:
        """Add the counts by which verl's losses divide, and return the data in host memory."""
        labels = data["loss_mask"].sum().cpu()
        dist.all_reduce(labels, group=self.get_data_parallel_group())
        tensordict_utils.assign_non_tensor(
            data, sp_size=1, batch_num_tokens=labels.item(), dp_size=self.get_data_parallel_size()
        )
        return data if data["input_ids"].is_cpu else data.cpu()

    def _check_model(self, score: Callable[[PackedRow], Tensor], longest: int) -> None:
        """Have ``pack_model`` check the model on a single sample.

        The first call's check runs a row that is twice as long as the call's samples together. A
        packed batch's samples may be far longer than what fits in memory without sharing.
        """
        with torch.no_grad():
            score(PackedRow.without_labels(longest))
        self._is_checked = True
        if self.rank == 0:
            name = self.model_config.architectures[0]
            log.warning("lockstep: verl's engine for %s computes shared prefixes once", name)

    def _compute_loss(
        self, loss_function: Callable[..., Any] | None, model_output: dict[str, Tensor], data: Any
    ) -> Any:
        if loss_function is None:
            return torch.ones(()), {}
        with upstream.autocast(self, get_device_name()):
            group = self.get_data_parallel_group()
            return loss_function(model_output=model_output, data=data, dp_group=group)

    def _score_row(self, data: Any, row: PackedRow) -> Tensor:
        row = PackedRow(*(tensor.to(get_device_id()) for tensor in row))
        with upstream.autocast(self, get_device_name()), _refusing_unpackable_model():
            return self._score(data, row)

    def _fields(self, data: Any) -> list[str]:
        """Return verl's name for each column of the scores."""
        option = partial(tensordict_utils.get_non_tensor_data, data)
        return ["log_probs", *(name for name in _STATISTICS if option(f"calculate_{name}", False))]

    def _score(self, data: Any, row: PackedRow) -> Tensor:
        """Run the model, and return the scores of a row's labels in the shape [labels, fields]."""
        batch, is_label = {**row._asdict(), "use_cache": False}, row.labels != IGNORE_INDEX
        temperature = max(float(data["temperature"]), _LOWEST_TEMPERATURE)
        if not (functions := [_STATISTICS[name] for name in self._fields(data)[1:]]):
            return lockstep.log_probs(self.module, batch, temperature=temperature)[is_label][
                :, None
            ]

        def statistics(logits: Tensor) -> Tensor:
            return torch.stack([function(logits) for function in functions], dim=1)

        log_probs, others = lockstep.log_probs(
            self.module, batch, temperature=temperature, statistics=statistics
        )
        return torch.cat([log_probs[..., None], others], dim=-1)[is_label]


class PackedValueEngine(PackedEngine):
    """The engine of a critic."""

    def _fields(self, data: Any) -> list[str]:
        return ["values"]

    def _score(self, data: Any, row: PackedRow) -> Tensor:
        output = self.module(
            input_ids=row.input_ids, position_ids=row.position_ids, use_cache=False
        )
        values: Tensor = output.logits[0]
        return values[lockstep.Targets({"labels": row.labels}).places]


@contextmanager
def _refusing_unpackable_model() -> Iterator[None]:
    """Give the error of ``pack_model`` a hint that a user of verl can follow."""
    try:
        yield
    except RuntimeError as error:
        if "fallback" not in getattr(error, "options", ()):
            raise
        problem = getattr(error, "problem", error)
        raise refusal(f"model.path names a model that fails its check: {problem}") from error
