"""Runs vLLM's loader on tensors that have no data, to learn how it would use the senders' weights.

A real reload cannot be undone. The dry run lets a server refuse a wrong model and go on serving.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module

from lockstep._upstream.torch.write_tracing import (
    TorchDispatchMode,
    tensor_arguments,
    writes_in_place,
)
from lockstep._upstream.vllm import reloading
from lockstep._weightsync.layout import CASTABLE, Entry
from lockstep._weightsync.loader import WeightUse
from lockstep._weightsync.views import storage_of

_HINT = (
    "hint: serve a model with the trainer's config and vocabulary, and leave none of its weights "
    "out; name any others, such as a value head, in ignore"
)

Writes = Counter[str | None]
"""How many elements of one tensor were written from each weight, or under None from elsewhere."""


def dry_run(model: Any, offered: Mapping[str, Entry], quantized: bool) -> dict[str, WeightUse]:
    """Return the weights that the loader uses, or raise a ValueError if they do not fit."""
    dummies = {n: torch.zeros((), dtype=e.dtype).expand(e.shape) for n, e in offered.items()}
    first_names: dict[torch.Tensor, str] = {}
    tied_to = {name: first_names.setdefault(tensor, name) for name, tensor in _tensors(model)}
    first_loaded = reloading.first_loaded_names(model)

    with reloading.as_before_loading(model), torch.no_grad():
        tensors = dict(_tensors(model))
        targets = {storage_of(tensor): tied_to.get(name, name) for name, tensor in tensors.items()}
        recorder = _WriteRecorder(dummies, targets)
        try:
            with recorder:
                model.load_weights(recorder.weights())
        except Exception as error:
            cause = str(error).partition("\n")[0][:300] or type(error).__name__
            name = recorder.current_name
            shape = f" of shape {offered[name].shape}" if name in offered else ""
            raise ValueError(f"vLLM cannot load {name}{shape}: {cause}\n{_HINT}") from error

    incomplete = []
    for name, tensor in tensors.items():
        writes = recorder.writes[tied_to.get(name, name)]
        _refuse_overwriting(writes, tensor)
        if writes:
            is_incomplete = not reloading.is_fully_loaded(tensor, writes.total())
        elif first_loaded:
            is_incomplete = name in first_loaded and tensor.numel() > 0
        else:  # Without a record, every parameter is needed, except scales, which have defaults.
            is_incomplete = isinstance(tensor, torch.nn.Parameter) and tensor.ndim > int(quantized)
        if is_incomplete:
            incomplete.append(name)
    if incomplete:
        more = f" and {len(incomplete) - 3} more" if len(incomplete) > 3 else ""
        raise ValueError(f"no rank sends all of vLLM's {', '.join(incomplete[:3])}{more}\n{_HINT}")
    _refuse_quantized_checkpoint(offered, recorder.uses)
    return recorder.uses


def _refuse_overwriting(writes: Writes, tensor: torch.Tensor) -> None:
    """Raise if several weights together write more elements than a tensor has."""
    by_weight = {name: count for name, count in writes.items() if name}
    if len(by_weight) > 1 and sum(by_weight.values()) > tensor.numel():
        raise ValueError(
            f"{' and '.join(list(by_weight)[:2])} are one tensor in vLLM, but separate on the "
            "senders\nhint: tie them in the trainer, as PEFT's ensure_weight_tying does, or serve "
            "a checkpoint that has both and tie_word_embeddings=false"
        )


def _refuse_quantized_checkpoint(
    offered: Mapping[str, Entry], uses: Mapping[str, WeightUse]
) -> None:
    for name, use in uses.items():
        if offered[name].dtype in CASTABLE and use.dtype not in CASTABLE:
            raise ValueError(
                f"{name} is {offered[name].dtype}, but vLLM has loaded it quantized, as "
                f"{use.dtype}\nhint: serve the unquantized checkpoint, with --quantization if "
                "need be"
            )


def _tensors(model: Module) -> list[tuple[str, torch.Tensor]]:
    parameters = model.named_parameters(remove_duplicate=False)
    return [*parameters, *model.named_buffers(remove_duplicate=False)]


class _WriteRecorder(TorchDispatchMode):
    """Counts the loader's writes into the model, and does not make them.

    Args:
        dummies: A tensor in place of each offered weight.
        targets: The names of the model's tensors, by their storages.

    Attributes:
        uses: The weights that the loader has used.
        writes: The writes into each of the model's tensors.
        current_name: The name of the weight that the loader was given last.
    """

    def __init__(
        self, dummies: Mapping[str, torch.Tensor], targets: Mapping[StorageWeakRef, str]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dummies, self._targets = dummies, targets
        self._names = {storage_of(tensor): name for name, tensor in dummies.items()}
        self.uses: dict[str, WeightUse] = {}
        self.writes: dict[str, Writes] = defaultdict(Counter)
        self.current_name = "the weights"

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the dummies for the loader, and keep track of which one it is working on."""
        for name, tensor in self._dummies.items():
            self.current_name = name
            yield name, tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = tensor_arguments(args, kwargs)
        read = [(self._names[s], t) for t in tensors if (s := storage_of(t)) in self._names]
        target = self._targets.get(storage_of(tensors[0])) if tensors else None
        if target and writes_in_place(func):
            if func is torch.ops.aten.copy_.default:
                args[1].expand_as(args[0])  # This raises for shapes that a real copy would refuse.
            self.writes[target][read[0][0] if read else None] += tensors[0].numel()
            for name, part in read:
                self._record_use(name, tensors[0].dtype, part)
            return tensors[0]
        for name, part in () if func.is_view else read:
            self._record_use(name, part.dtype, part)
        return func(*args, **(kwargs or {}))

    def _record_use(self, name: str, dtype: torch.dtype, part: torch.Tensor) -> None:
        before = self.uses[name].elements if name in self.uses else 0
        self.uses[name] = WeightUse(dtype, before + part.numel())
