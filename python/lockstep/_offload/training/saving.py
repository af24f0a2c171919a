"""``save_pretrained`` for a model that is trained offloaded, which writes one layer at a time."""

import logging
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep._offload.checkpoint.writer import TensorFile
from lockstep._offload.training.layout import Layer
from lockstep._offload.training.parameter import TrainedTensor
from lockstep._offload.training.ranks import Ranks
from lockstep._offload.training.source import TrainingSource
from lockstep._upstream.transformers_saving import as_saved, saves_only_adapters, tensors_to_save

_WEIGHTS_FILE = "model.safetensors"
_SHARD_FILES = ("model.safetensors.index.json", "model-?????-of-?????.safetensors")
# The arguments of transformers' method that make no difference to one safetensors file.
_WITHOUT_EFFECT = {"is_main_process", "max_shard_size", "safe_serialization", "save_function"}
_REMINDER_SECONDS = 20

log = logging.getLogger("lockstep")


def save_pretrained(
    model: Any,
    source: TrainingSource,
    save_directory: str | os.PathLike[str],
    *,
    save_original_format: bool = True,
    **options: Any,
) -> None:
    """Save a model as transformers does, in the dtype that it computes in, and in one file.

    All ranks must call this method, and the first rank writes. Earlier weights in the directory are
    replaced only once the new file is complete.
    """
    if saves_only_adapters(model):
        type(model).save_pretrained(model, save_directory, **options)
        return
    state = options.pop("state_dict", None)
    if unknown := [
        name for name, value in options.items() if value and name not in _WITHOUT_EFFECT
    ]:
        raise TypeError(
            f"save_pretrained of an offloaded model does not take {unknown[0]}\n"
            "hint: save to a directory, and then rename or upload the files"
        )
    directory = Path(save_directory).expanduser()
    convert = partial(as_saved, model) if save_original_format else dict
    by_layer: dict[Layer | None, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors_to_save(model, state).items():
        is_offloaded = isinstance(tensor, TrainedTensor)
        by_layer[source.state.layer_of[tensor.weight] if is_offloaded else None][name] = tensor
    layouts: dict[str, Tensor] = {}
    for tensors in by_layer.values():
        layouts |= convert({name: meta(t.shape, t.dtype) for name, t in tensors.items()})

    def write(file: TensorFile | None, tensors: Mapping[str, Any], loaded: list[Tensor]) -> None:
        if file:
            pairs = zip(tensors.items(), loaded, strict=False)
            values = {name: tensor.value_from(weight) for (name, tensor), weight in pairs}
            for name, tensor in convert({**tensors, **values}).items():
                file.write(name, tensor)

    wait_to_save(source, "save_pretrained")
    path = directory / _WEIGHTS_FILE
    with first_rank_writing(source.ranks, path, layouts, {"format": "pt"}) as file:
        with source.state.cache.unplanned(), torch.no_grad():
            for layer, tensors in by_layer.items():
                if layer is None:
                    write(file, tensors, [])
                else:
                    weights = tuple(tensor.weight for tensor in tensors.values())
                    source.run(weights, partial(write, file, tensors))
            source.wait_for_ranks("save_pretrained")
        source.ranks.channel.together(lambda: _save_config(model, directory) if file else None)
    if file:
        for stale in (found for pattern in _SHARD_FILES for found in directory.glob(pattern)):
            stale.unlink()


def wait_to_save(source: TrainingSource, method: str) -> None:
    """Wait for all ranks. Many scripts save on the first rank alone, so explain a long wait."""
    message = "lockstep: %s is waiting for the other ranks, which must all call it"
    reminder = threading.Timer(_REMINDER_SECONDS, log.warning, (message, method))
    if source.ranks.size > 1:
        reminder.start()
    try:
        source.wait_for_ranks(method)
    finally:
        reminder.cancel()


@contextmanager
def first_rank_writing(
    ranks: Ranks, path: Path, layouts: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> Iterator[TensorFile | None]:
    """Yield a new file on the first rank and None on the others, and then finish the file.

    If the file cannot be started or finished, all ranks raise.
    """
    file = ranks.channel.together(
        lambda: None if ranks.rank else TensorFile(path, layouts, metadata)
    )
    try:
        yield file
        ranks.channel.together(lambda: file.finish() if file else None)
    finally:
        if file:
            file.abandon()


def meta(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return a tensor that has no memory."""
    return torch.empty(shape, dtype=dtype, device="meta")


def _save_config(model: Any, directory: Path) -> None:
    """Write the files that go with the weights, and replace each earlier file in one step."""
    model.config.dtype, model.config.architectures = model.dtype, [type(model).__name__]
    with tempfile.TemporaryDirectory(dir=directory, prefix=".") as draft:
        model.config.save_pretrained(draft)
        if model.can_generate():
            model.generation_config.save_pretrained(draft)
        for path in Path(draft).iterdir():
            path.replace(directory / path.name)
