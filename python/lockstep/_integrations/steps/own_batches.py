"""Speeds up the trainer's own micro-batches, where its steps cannot run on packed batches.

The trainer then calls its loss once for each micro-batch, as it always does. ``pack_model``'s hooks
are on its models for the length of those calls, and skip the padding and the repeated prefixes.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from accelerate.utils import gather_object
from torch import nn

from lockstep._distributed import world
from lockstep._memory import Group, MemoryWatcher
from lockstep._model.info import ModelInfo
from lockstep._pack_model import hooks_for
from lockstep._pack_model.hooks import PackingHooks
from lockstep._pack_model.padding import watching_padding

log = logging.getLogger("lockstep")


class OwnBatches:
    """Packs the calls of a trainer's models, unless its loss reads their outputs at padding.

    A packed call does not compute those outputs. A custom loss therefore gets its first
    micro-batch unpacked, and also the first one with padding, to show whether it reads them.

    Args:
        has_custom_loss: Reports whether the user wrote the trainer's loss.
    """

    def __init__(self, trainer: Any, has_custom_loss: Callable[[], bool]) -> None:
        self._trainer, self._has_custom_loss = trainer, has_custom_loss
        self._has_watched = self._has_seen_padding = self._reads_padding = False
        self._hooks: dict[nn.Module, PackingHooks | None] = {}
        self._watcher: MemoryWatcher | None = None

    def begin_run(self) -> None:
        """Forget what was measured, because the model may be wrapped or replaced for a new run."""
        self._watcher = None

    @contextlib.contextmanager
    def around_micro_batch(self, inputs: Any) -> Iterator[None]:
        """Surround the forward and backward passes of a micro-batch, on all ranks together."""
        trainer = self._trainer
        if not self._must_watch(inputs):
            with self.packed(may_have_padding=False), self._recomputing(inputs):
                yield
            return
        with watching_padding(modules_of(trainer), self.stay_unpacked):
            yield
        self._has_watched, self._reads_padding = True, any(gather_object([self._reads_padding]))
        if self._reads_padding and trainer.is_world_process_zero():
            log.warning("lockstep: the model runs unpacked, since the loss reads its padding")

    def must_watch_any(self, micro_batches: Sequence[Any]) -> bool:
        """Report whether a step has a micro-batch to watch. All ranks must call this together."""
        if not self._is_undecided():
            return False
        has_padding = any(gather_object([any(map(_may_have_padding, micro_batches))]))
        return has_padding or not self._has_watched

    def groups(self, batches: Sequence[Mapping[str, Any]]) -> Iterator[Group]:
        """Return the groups in which an offloaded model runs a step, on all ranks together."""
        return self._memory().groups(batches)

    def stay_unpacked(self) -> None:
        """Record that the loss reads padding, so that no rank packs its models."""
        self._reads_padding = True

    def packed(self, may_have_padding: bool = True) -> contextlib.ExitStack:
        """Return a context in which the models' calls are packed, if that is known to be exact."""
        installed = contextlib.ExitStack()
        is_unknown = may_have_padding and self._is_undecided()
        if self._reads_padding or is_unknown or _divides_calls(self._trainer):
            return installed
        # Other modules than those with a config, such as a loss, are not models.
        models = [module for module in modules_of(self._trainer) if hasattr(module, "config")]
        self._hooks = {
            model: self._hooks[model] if model in self._hooks else hooks_for(ModelInfo(model))
            for model in models
        }
        for hooks in filter(None, self._hooks.values()):
            installed.enter_context(hooks.install())
        return installed

    def _recomputing(self, inputs: Any) -> AbstractContextManager[None]:
        """Return a context in which only as many layers are recomputed as memory requires."""
        trainer = self._trainer
        # The inputs of a trainer that samples its completions say nothing of their size.
        if _divides_calls(trainer) or not isinstance(inputs, Mapping):
            return contextlib.nullcontext()
        return self._memory().around(inputs, in_step_with_other_ranks=trainer.get_tp_size() > 1)

    def _memory(self) -> MemoryWatcher:
        if self._watcher is None:
            self._watcher = MemoryWatcher(**memory_arguments(self._trainer))
        return self._watcher

    def _is_undecided(self) -> bool:
        """Report whether a custom loss has yet to show if it reads the outputs at padding."""
        return not (self._has_seen_padding or self._reads_padding) and self._has_custom_loss()

    def _must_watch(self, inputs: Any) -> bool:
        """Report whether to watch a micro-batch. All ranks must call this together."""
        if not self._is_undecided():
            return False
        self._has_seen_padding = any(gather_object([_may_have_padding(inputs)]))
        return self._has_seen_padding or not self._has_watched


def modules_of(trainer: Any) -> list[nn.Module]:
    """Return the trainer's model, and any teacher or reference that it keeps under any name."""
    modules = (value for value in vars(trainer).values() if isinstance(value, nn.Module))
    return list(dict.fromkeys(modules))


def memory_arguments(trainer: Any) -> dict[str, Any]:
    """Return the arguments that tell the package ``_memory`` about a trainer."""
    model, args = ModelInfo(trainer.model).module, trainer.args
    own = trainer.model, trainer.model_wrapped
    return {
        "model": model,
        "memory": trainer._limits.memory,
        "optimizer": trainer.optimizer,
        "device": args.device,
        "group": world() if args.world_size > 1 else None,
        "others": [module for module in modules_of(trainer) if module not in own],
        # An offloaded model runs eagerly, even with torch_compile.
        "is_compiled": args.torch_compile and not trainer._is_offloaded,
    }


def divides_sequences(trainer: Any) -> bool:
    """Report whether Trainer's own context or sequence parallelism is on."""
    parallelism = trainer.accelerator.parallelism_config
    return bool(parallelism and parallelism.non_data_parallel_size > parallelism.tp_size)


def _may_have_padding(inputs: Any) -> bool:
    if not isinstance(inputs, Mapping):  # The trainer has yet to sample its completions.
        return True
    return not all(mask.all() for name, mask in inputs.items() if name.endswith("attention_mask"))


def _divides_calls(trainer: Any) -> bool:
    """Report whether a call of the model gets only a part of a micro-batch."""
    return trainer.args.n_gpu > 1 or divides_sequences(trainer)
