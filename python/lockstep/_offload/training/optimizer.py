"""The optimizer of a model that was offloaded with ``train=True``."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lockstep._offload.training import checkpoints
from lockstep._offload.training.layout import Shard
from lockstep._offload.training.parameter import TrainedTensor
from lockstep._offload.training.source import TrainingSource
from lockstep._offload.training.updates import State, Update, UpdateRule, options_of

_CLIPPING_EPSILON = 1e-6  # torch.nn.utils.clip_grad_norm_ adds this to the norm.


def offload_optimizer(
    optimizer_class: type[torch.optim.Optimizer],
    params: nn.Module | Iterable[Any],
    *,
    max_grad_norm: float | None = None,
    **options: Any,
) -> "OffloadedOptimizer":
    """Return an optimizer that keeps its state within the budget of an offloaded model.

    The weights change as they would under ``optimizer_class`` in memory, up to rounding. With
    several ranks, all must call this function, and the gradients are averaged over the ranks.

    Args:
        optimizer_class: An element-wise optimizer, such as ``torch.optim.AdamW`` or ``SGD``.
        params: A model that was offloaded with ``train=True``, or its parameters, or groups of them
            as any optimizer takes them. Ordinary parameters may be among them.
        max_grad_norm: If given, each step first clips the gradients as ``clip_grad_norm_`` does.
        **options: The arguments of ``optimizer_class``, such as ``lr``.

    Returns:
        The optimizer, which works with PyTorch's schedulers.

    Raises:
        OSError: If the disk has no room for the optimizer's state.
        TypeError: If ``optimizer_class`` is not a class of optimizers.
        ValueError: If the optimizer is not element-wise, or the parameters are not those of one
            model that was offloaded with ``train=True``.
    """
    if not (
        isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.Optimizer)
    ):
        raise TypeError(
            f"optimizer_class must be a class of optimizers, not {type(optimizer_class).__name__}\n"
            "hint: call offload_optimizer(torch.optim.AdamW, model, lr=...)"
        )
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ValueError(
            f"max_grad_norm is {max_grad_norm}, but must be above 0\n"
            "hint: leave it out to train without clipping"
        )
    params = params.parameters() if isinstance(params, nn.Module) else params
    return OffloadedOptimizer(optimizer_class, params, max_grad_norm, options)


class OffloadedOptimizer(torch.optim.Optimizer):
    """What ``offload_optimizer`` returns. With several ranks, all must call each method.

    Attributes:
        max_grad_norm: The norm to which ``step`` clips the gradients, or None.
        grad_norm: The norm that the gradients had when they were last clipped, or None.
    """

    def __init__(
        self,
        optimizer_class: type[torch.optim.Optimizer],
        params: Iterable[Any],
        max_grad_norm: float | None,
        options: State,
    ) -> None:
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self._reference = _StateReference()
        groups = torch.optim.Optimizer(params, {}).param_groups  # This validates and groups them.
        self._source = _only_source(groups)
        like = torch.empty(0, dtype=self._source.state.dtype, device=self._source.device)
        self._rule = UpdateRule(optimizer_class, options, like)
        super().__init__(groups, self._rule.defaults)
        self._source.ranks.channel.together(self._reserve_moments)
        with self._source.changing():
            self._source.state.forget_moments(self._shards())

    def add_param_group(self, param_group: State) -> None:
        """Add a group of parameters, as any optimizer does."""
        super().add_param_group(param_group)
        _only_source(self.param_groups, self._source)
        self._rule.require_element_wise(options_of(param_group))
        for parameter in param_group["params"]:
            if not isinstance(parameter, TrainedTensor):
                self._source.ranks.copy_first_(parameter.detach())

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip all gradients together, as ``torch.nn.utils.clip_grad_norm_`` does.

        Args:
            max_norm: The largest norm to leave. With ``float("inf")``, the norm is only measured.

        Returns:
            The Euclidean norm of the gradients before clipping.
        """
        self._finish_gradients("clip_grad_norm_")
        return self._clip(max_norm)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a step. Each offloaded weight is updated just before it is next read.

        Args:
            closure: Computes the loss and its gradients, as for any optimizer.

        Returns:
            The closure's result, or None.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        self._finish_gradients("step")
        if self.max_grad_norm is not None:
            self._clip(self.max_grad_norm)
        self._reserve_moments()  # A scheduler may have turned momentum on.
        source, updates = self._source, {}
        for group in self.param_groups:
            options = options_of(group)
            for parameter in group["params"]:
                if isinstance(parameter, TrainedTensor):
                    if (shard := source.state.shards[parameter.weight]).factor is not None:
                        updates[shard] = Update(self._rule, options, shard.factor)
                        torch.autograd.graph.increment_version(parameter)
                elif parameter.grad is not None:
                    state = self.state[parameter]
                    state |= self._rule.apply(options, parameter, parameter.grad, state)
        with source.changing():
            source.state.schedule(updates)
        return loss

    def save_checkpoint(self, path: str | os.PathLike[str], extra: Any = None) -> None:
        """Write everything that training needs to resume into one file, within the budget.

        The file holds the master weights, the optimizer's state and groups, and the model's
        buffers. It replaces an earlier file only once it is complete. The first rank writes it.

        Args:
            path: The file to write.
            extra: Anything else to keep with them, such as the ``state_dict`` of a scheduler. It
                may hold tensors, numbers, strings and containers of them.

        Raises:
            OSError: If the disk has no room for the file.
        """
        checkpoints.save(self, self._source, self._rule, Path(path).expanduser(), extra)

    def load_checkpoint(self, path: str | os.PathLike[str]) -> Any:
        """Restore the weights and this optimizer from a checkpoint of any number of ranks.

        Args:
            path: A file that ``save_checkpoint`` wrote. Every rank reads its own part.

        Returns:
            The ``extra`` that was saved.

        Raises:
            ValueError: If the file is damaged, or is of another model or optimizer.
        """
        return checkpoints.load(self, self._source, self._rule, Path(path).expanduser())

    def state_dict(self) -> State:
        """Return a reference to the state, which cannot be saved. Use ``save_checkpoint``.

        Accelerate takes an optimizer's ``state_dict`` and loads it again, to move the state.
        """
        return {"state": self._reference}

    def load_state_dict(self, state_dict: State) -> None:
        """Accept only this optimizer's own ``state_dict``. Use ``load_checkpoint``."""
        if state_dict.get("state") is not self._reference:
            _refuse_state_dict()

    def __getstate__(self) -> NoReturn:
        _refuse_state_dict()

    def _shards(self) -> list[Shard]:
        shards, parameters = self._source.state.shards, _parameters_of(self.param_groups)
        return [shards[p.weight] for p in parameters if isinstance(p, TrainedTensor)]

    def _ordinary_parameters(self) -> list[Tensor]:
        return [p for p in _parameters_of(self.param_groups) if not isinstance(p, TrainedTensor)]

    def _reserve_moments(self) -> None:
        names = {}
        for group in self.param_groups:
            moments = self._rule.moment_names(options_of(group))
            for p in group["params"]:
                if isinstance(p, TrainedTensor) and (p.requires_grad or p.grad is not None):
                    names[p.weight] = moments
        self._source.state.reserve_moments(names)

    def _finish_gradients(self, method: str) -> None:
        """Wait for the gradients of all ranks, and average those of the ordinary parameters."""
        ranks, ordinary = self._source.ranks, self._ordinary_parameters()
        ranks.require_same_ranks()
        self._source.wait_for_ranks(method)
        if ranks.size > 1 and ordinary:
            by_rank = ranks.channel.gather(lambda: [p.grad is not None for p in ordinary])
            for parameter, *has_gradient in zip(ordinary, *by_rank, strict=True):
                if any(has_gradient):
                    own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    parameter.grad = ranks.sum_(own).div_(ranks.size)

    def _clip(self, max_norm: float) -> Tensor:
        factors = {shard: shard.factor for shard in self._shards() if shard.factor}
        gradients = [p.grad for p in self._ordinary_parameters() if p.grad is not None]
        total = torch.zeros((), dtype=torch.float64, device=self._source.device)
        for shard, factor in factors.items():
            total += shard.squared_norm * factor**2
        self._source.ranks.sum_(total)
        for gradient in gradients:
            total += torch.linalg.vector_norm(gradient, dtype=total.dtype).square()
        self.grad_norm = norm = total.sqrt().to(self._source.state.dtype)
        scale = (max_norm / (norm + _CLIPPING_EPSILON)).clamp(max=1).item()
        for shard, factor in factors.items():
            shard.factor = factor * scale
        for gradient in gradients:
            gradient.mul_(scale)
        return norm


class _StateReference:
    """Stands for an optimizer's state, and can be neither pickled nor copied."""

    def __reduce__(self) -> NoReturn:
        _refuse_state_dict()


def _refuse_state_dict() -> NoReturn:
    raise RuntimeError(
        "the optimizer's state is offloaded, so it cannot be saved or loaded as a state_dict\n"
        "hint: use optimizer.save_checkpoint(path) and optimizer.load_checkpoint(path); in place "
        "of Trainer, use lockstep.PackedTrainer"
    )


def _parameters_of(groups: list[State]) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def _only_source(groups: list[State], *known: TrainingSource) -> TrainingSource:
    parameters = _parameters_of(groups)
    sources = {*known, *(p.source for p in parameters if isinstance(p, TrainedTensor))}
    if len(sources) > 1:
        raise ValueError(
            "the parameters belong to several offloaded models\nhint: give each its own optimizer"
        )
    if not sources:
        raise ValueError(
            "none of the parameters is offloaded for training\n"
            "hint: load the model with offload_pretrained(name, budget=..., train=True)"
        )
    return sources.pop()
