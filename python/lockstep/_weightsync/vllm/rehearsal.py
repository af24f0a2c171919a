"""Runs vLLM's loader on tensors with no data, to learn what it makes of a sender's names.

A reload cannot be undone, so this is where a wrong model is refused while the server still serves.
"""

import contextlib
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.model_loader.reload import layerwise, meta, utils

from lockstep._weightsync.layout import CASTABLE, Entry
from lockstep._weightsync.loader import Use
from lockstep._weightsync.pieces import storage_of

_HINT = (
    "hint: serve a model with the trainer's config and vocabulary, and leave none of its weights "
    "out; name any others, such as a value head, in ignore"
)


def rehearse(model: Any, offered: Mapping[str, Entry], quantized: bool) -> dict[str, Use]:
    """Return the weights that the loader uses."""
    stand_ins = {n: torch.zeros((), dtype=e.dtype).expand(e.shape) for n, e in offered.items()}
    first_names: dict[torch.Tensor, str] = {}
    same_as = {name: first_names.setdefault(tensor, name) for name, tensor in _tensors(model)}
    required = getattr(model, "_required_params", None)  # what vLLM loaded when it started

    with _as_built(model), torch.no_grad():
        built = dict(_tensors(model))
        seen = _Recorder(stand_ins, {storage_of(t): same_as.get(n, n) for n, t in built.items()})
        try:
            with seen:
                model.load_weights(seen.handing(stand_ins))
        except Exception as error:
            cause = str(error).partition("\n")[0][:300] or type(error).__name__
            shape = f" of shape {offered[seen.last].shape}" if seen.last in offered else ""
            raise ValueError(f"vLLM cannot load {seen.last}{shape}: {cause}\n{_HINT}") from error

    lacking = []
    for name, tensor in built.items():
        writers = seen.written[same_as.get(name, name)]
        _refuse_overwriting(writers, tensor)
        if writers:
            padded = getattr(tensor, "fill_on_reload", False)
            short = writers.total() < utils.get_tensor_load_numel(tensor) and not padded
        elif required:
            short = name in required and tensor.numel() > 0
        else:  # it started on dummy weights; scales may have defaults
            short = isinstance(tensor, torch.nn.Parameter) and tensor.ndim > int(quantized)
        lacking += [name] * short
    if lacking:
        more = f" and {len(lacking) - 3} more" * (len(lacking) > 3)
        raise ValueError(f"no rank sends all of vLLM's {', '.join(lacking[:3])}{more}\n{_HINT}")
    for name, (dtype, _) in seen.taken.items():
        if offered[name].dtype in CASTABLE and dtype not in CASTABLE:
            raise ValueError(
                f"{name} is {offered[name].dtype}, but vLLM has loaded it quantized, as {dtype}\n"
                "hint: serve the unquantized checkpoint, with --quantization if need be"
            )
    return dict(seen.taken)


def _refuse_overwriting(writers: Counter[str | None], tensor: torch.Tensor) -> None:
    named = {name: count for name, count in writers.items() if name}
    if len(named) > 1 and sum(named.values()) > tensor.numel():
        raise ValueError(
            f"{' and '.join(list(named)[:2])} are one tensor in vLLM, but separate on the senders\n"
            "hint: tie them in the trainer, as PEFT's ensure_weight_tying does, or serve a "
            "checkpoint that has both and tie_word_embeddings=false"
        )


def _tensors(model: Module) -> list[tuple[str, torch.Tensor]]:
    parameters = model.named_parameters(remove_duplicate=False)
    return [*parameters, *model.named_buffers(remove_duplicate=False)]


@contextlib.contextmanager
def _as_built(model: Module) -> Iterator[None]:
    """Swap in the meta tensors that vLLM keeps of each layer as it was before loading."""
    before = {layer: dict(vars(layer)) for layer in model.modules()}
    try:
        for layer in before:
            for registry in "_parameters", "_buffers", "_non_persistent_buffers_set":
                vars(layer)[registry] = vars(layer)[registry].copy()
            info = layerwise.get_layerwise_info(layer)
            twins = tuple({n: _twin(t) for n, t in kind.items()} for kind in info.restore_metadata)
            meta.restore_layer_on_meta(layer, dataclasses.replace(info, restore_metadata=twins))
        yield
    finally:
        for layer, attributes in before.items():
            vars(layer).clear()
            vars(layer).update(attributes)


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a meta tensor, without the wrapper by which vLLM puts off loading to quantize."""
    twin = meta.to_meta_tensor(tensor)
    if hasattr(twin, "weight_loader"):
        twin.weight_loader = layerwise._get_original_loader(twin)
    return twin  # type: ignore[no-any-return]


class _Recorder(TorchDispatchMode):
    """Counts the writes into the model in place of making them.

    Attributes:
        taken: The weights that the loader has used.
        written: For each of the model's tensors, how many elements it has written from each weight,
            or under None from anything else.
        last: The name that it was last handed.
    """

    def __init__(
        self, stand_ins: Mapping[str, torch.Tensor], targets: Mapping[StorageWeakRef, str]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = {storage_of(tensor): name for name, tensor in stand_ins.items()}
        self._targets = targets
        self.taken: dict[str, Use] = {}
        self.written: dict[str, Counter[str | None]] = defaultdict(Counter)
        self.last = "the weights"

    def handing(self, stand_ins: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        for self.last, tensor in stand_ins.items():
            yield self.last, tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        read = [(self._names[s], t) for t in tensors if (s := storage_of(t)) in self._names]
        target = self._targets.get(storage_of(tensors[0])) if tensors else None
        if target and func._schema.is_mutable:
            if func is torch.ops.aten.copy_.default:
                args[1].expand_as(args[0])  # which raises as copying would
            self.written[target][read[0][0] if read else None] += tensors[0].numel()
            for name, part in read:
                self._take(name, tensors[0].dtype, part)
            return tensors[0]
        for name, part in () if func.is_view else read:
            self._take(name, part.dtype, part)
        return func(*args, **(kwargs or {}))

    def _take(self, name: str, dtype: torch.dtype, part: torch.Tensor) -> None:
        before = self.taken[name].elements if name in self.taken else 0
        self.taken[name] = Use(dtype, before + part.numel())
