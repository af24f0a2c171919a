"""The stages of ``from_pretrained`` in transformers, other than reading the weights.

``from_pretrained`` has no way to leave weights in their files, and its stages are private or
undocumented. Offloading runs the same stages from here. Tested with transformers 5.16 and 5.27.

transformers is imported only inside functions, because a plain module is offloaded without it.
"""

import copy
import importlib
import re
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from lockstep._upstream import require
from lockstep._upstream.torch.tensors import write_count

TensorLike = TypeVar("TensorLike")

GROUPED_MM_FALLBACK = "transformers::grouped_mm_fallback"
"""The operator by which transformers multiplies experts where PyTorch has no grouped kernel."""


def is_transformers_model(module: torch.nn.Module) -> bool:
    """Report whether a module is a ``PreTrainedModel``, without importing transformers."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def require_grouped_mm_fallback() -> None:
    """Raise if that operator was renamed, since every expert of a layer would then be loaded."""
    importlib.import_module("transformers.integrations.moe")  # This registers the operator.
    namespace, _, name = GROUPED_MM_FALLBACK.partition("::")
    require(getattr(torch.ops, namespace), name)


def make_quantizer(scheme: dict[str, Any]) -> Any:
    """Return the quantizer for a checkpoint that is already quantized with this scheme."""
    from transformers.quantizers.auto import AutoHfQuantizer

    quantizer = AutoHfQuantizer.from_config(scheme, pre_quantized=True)
    quantizer.validate_environment()
    return quantizer


def build_on_meta(model_class: Any, config: Any, dtype: torch.dtype | str, quantizer: Any) -> Any:
    """Build a model on the meta device, with the layers and dtypes that ``from_pretrained`` gives.

    Args:
        model_class: An auto class, or the class of one architecture.
        quantizer: Replaces the linear layers with quantized ones. It may be None.
    """
    # Only the auto classes have a public from_config, and a config does not name its auto class.
    is_auto_class = hasattr(model_class, "from_config")
    build = model_class.from_config if is_auto_class else model_class._from_config
    with torch.device("meta"):
        model = build(config, dtype=dtype)
        if quantizer:
            quantizer.preprocess_model(model=model, dtype=model.config.dtype, device_map=None)
    # Some weights stay in float32 in a model of 16 bits, such as the wo layers of T5.
    for pattern, kept in model._get_dtype_plan(model.config.dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name) and tensor.is_floating_point():
                tensor.data = tensor.data.to(kept)
    return model


def initialize(model: Any, part: torch.nn.Module) -> None:
    """Give a part of a model the random weights that it gets if a checkpoint lacks it."""
    with torch.no_grad():
        part.apply(model._init_weights)


def attach_quantizer(model: Any, quantizer: Any) -> None:
    """Mark a model as quantized once it has its weights, so that PEFT and Trainer treat it so."""
    model.hf_quantizer = quantizer  # Only from_pretrained creates this attribute.
    quantizer.postprocess_model(model)


def convert_checkpoint(model: Any, checkpoint: Mapping[str, TensorLike]) -> dict[str, TensorLike]:
    """Rename, fuse and split a checkpoint's tensors into those of a model's ``state_dict``.

    Raises:
        ValueError: If a tensor to be fused is missing, or a conversion needs an operation that the
            checkpoint's values do not support.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
    wanted, prefix = model.state_dict(), model.base_model_prefix

    tensors: dict[str, TensorLike] = {}
    pending: dict[str, Any] = {}
    for key in sorted(checkpoint, key=loading.dot_natural_key):  # Expert 2 precedes expert 10.
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:  # The checkpoint is already in the model's layout.
            name, pattern = key, None
        if pattern is None:
            tensors[name] = checkpoint[key]
        elif name in wanted:
            if name not in pending:
                pending[name] = copy.deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, checkpoint[key])

    for name, converter in pending.items():
        for target, result in _run_converter(converter, name, model).items():
            tensors[target] = result[0] if isinstance(result, list) else result
    return tensors


def _run_converter(converter: Any, name: str, model: Any) -> Any:
    counts = {pattern: len(found) for pattern, found in converter.collected_tensors.items()}
    convert = converter.convert  # If this method is gone, the handler below must not hide that.
    try:
        return convert(name, model=model, config=model.config)
    except (AttributeError, TypeError, RuntimeError) as error:
        if len(set(counts.values())) > 1:
            fewest = min(counts, key=counts.__getitem__)
            raise ValueError(
                f"the checkpoint lacks some {fewest}, from which {name} is made\n"
                "hint: download or save it again"
            ) from error
        operations = " and ".join(type(operation).__name__ for operation in converter.operations)
        raise ValueError(
            f"transformers makes {name} with {operations}, which cannot be done from disk\n"
            "hint: save the model once with save_pretrained(path, save_original_format=False)"
        ) from error


def compute_buffers(model: Any, names: list[str]) -> dict[str, torch.Tensor]:
    """Return the values of those named buffers that the model's initialization computes.

    Rotary frequencies are such buffers. The initialization runs on a copy of the model in which
    only the named buffers have memory. A buffer that it leaves untouched is not in the result.
    """
    replacements: dict[int, Any] = {}
    for buffer in model.buffers():
        replacements[id(buffer)] = torch.empty_like(buffer, device="meta")
    for parameter in model.parameters():
        # A quantized weight has an integer dtype, for which random initialization would fail.
        dtype = parameter.dtype if parameter.is_floating_point() else torch.float32
        empty = torch.empty(parameter.shape, dtype=dtype, device="meta")
        replacements[id(parameter)] = torch.nn.Parameter(empty, requires_grad=False)
    for buffer in map(model.get_buffer, names):
        replacements[id(buffer)] = torch.zeros_like(buffer, device="cpu")
    blank = {name: replacements[id(model.get_buffer(name))] for name in names}
    writes = {name: write_count(buffer) for name, buffer in blank.items()}

    twin = copy.deepcopy(model, replacements)
    for module in twin.modules():
        # Initialization skips a module that has this mark. If transformers renames the mark, the
        # buffers stay untouched, and offloading refuses the model for lack of their values.
        vars(module).pop("_is_hf_initialized", None)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        twin.initialize_weights()
    results = {name: twin.get_buffer(name) for name in names}
    return {
        name: buffer
        for name, buffer in results.items()
        if buffer is not blank[name] or write_count(buffer) != writes[name]
    }
