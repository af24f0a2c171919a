"""What ``from_pretrained`` does to a transformers model besides copying tensors into it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from lockstep._offload.stored import Stored


def convert(model: Any, checkpoint: Mapping[str, Stored]) -> dict[str, Stored]:
    """Return the checkpoint under the model's names, with tensors fused and split as it needs."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
    wanted, prefix = model.state_dict(), model.base_model_prefix

    tensors: dict[str, Stored] = {}
    pending: dict[str, Any] = {}
    for key in sorted(checkpoint, key=loading.dot_natural_key):  # expert 2 before expert 10
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if pattern is None:
            tensors[name] = checkpoint[key]
        elif name in wanted:
            if name not in pending:
                pending[name] = copy.deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, checkpoint[key])

    for name, converter in pending.items():
        counts = {pattern: len(found) for pattern, found in converter.collected_tensors.items()}
        try:
            results = converter.convert(name, model=model, config=model.config)
        except (AttributeError, TypeError, RuntimeError) as error:
            if len(set(counts.values())) > 1:
                fewest = min(counts, key=counts.__getitem__)
                raise ValueError(
                    f"the checkpoint lacks some {fewest}, from which {name} is made\n"
                    "hint: download or save it again"
                ) from error
            operations = " and ".join(type(op).__name__ for op in converter.operations)
            raise ValueError(
                f"transformers makes {name} with {operations}, which cannot be done from disk\n"
                "hint: save the model once with save_pretrained(path, save_original_format=False)"
            ) from error
        for target, result in results.items():
            tensors[target] = result[0] if isinstance(result, list) else result
    return tensors


def compute_buffers(model: Any, names: list[str]) -> dict[str, torch.Tensor]:
    """Return those of these buffers that the model can compute, such as rotary frequencies.

    The model's initialization runs on a twin that has memory for nothing else.
    """
    tensors = [*model.parameters(), *model.buffers()]
    twins: dict[int, Any] = {id(t): torch.empty_like(t, device="meta") for t in tensors}
    for parameter in model.parameters():
        empty = twins[id(parameter)]
        drawable = empty if empty.is_floating_point() else empty.float()  # a packed weight
        twins[id(parameter)] = torch.nn.Parameter(drawable, requires_grad=False)
    for buffer in map(model.get_buffer, names):
        twins[id(buffer)] = torch.zeros_like(buffer, device="cpu")
    blank = {name: twins[id(model.get_buffer(name))] for name in names}
    versions = {name: buffer._version for name, buffer in blank.items()}
    twin = copy.deepcopy(model, twins)
    for module in twin.modules():
        module._is_hf_initialized = False
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        twin.initialize_weights()
    computed = {name: twin.get_buffer(name) for name in names}
    return {
        name: buffer
        for name, buffer in computed.items()
        if buffer is not blank[name] or buffer._version != versions[name]
    }
