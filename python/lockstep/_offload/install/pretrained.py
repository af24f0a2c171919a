"""Builds and offloads a transformers model from its name."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist

from lockstep._offload.checkpoint import fp8
from lockstep._offload.checkpoint.listing import open_checkpoint
from lockstep._offload.install.offload import offload, training_options
from lockstep._offload.memory.devices import choose_memory
from lockstep._planner import bytes_in
from lockstep._upstream import transformers_loading

_ADAPTER_CONFIG = "adapter_config.json"
_FILES_TO_DOWNLOAD = [
    _ADAPTER_CONFIG,
    "adapter_model.*",
    "config.json",
    "generation_config.json",
    "model*.safetensors*",
]
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_USE_OFFLOAD = "build the model on the meta device and call offload"
# The arguments of from_pretrained that do not apply, each with the hint that its error gives.
_UNSUPPORTED_OPTIONS = {
    "device_map": "leave it out; budget says how much is in memory, and device where",
    "gguf_file": "use a safetensors checkpoint",
    "low_cpu_mem_usage": "leave it out; no weight is read until it is needed",
    "max_memory": "give budget instead",
    "offload_folder": "leave it out; weights are read from the checkpoint itself",
    "proxies": "set HTTPS_PROXY instead",
    "quantization_config": "quantize it once with from_pretrained, save it, and offload that",
    "trust_remote_code": f"leave it out, or for a model with its own code, {_USE_OFFLOAD}",
}

log = logging.getLogger("lockstep")


@torch.inference_mode(False)
def offload_pretrained(
    name: str | os.PathLike[str],
    *,
    budget: int | str,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | str = "auto",
    model_class: Any = None,
    subfolder: str = "",
    train: bool = False,
    directory: str | os.PathLike[str] | None = None,
    offload_activations: bool = False,
    process_group: "dist.ProcessGroup | None" = None,
    **options: Any,
) -> Any:
    """Load a transformers model like ``from_pretrained``, but leave its weights in the checkpoint.

    At most ``budget`` bytes of weights are in memory at a time, as described for ``offload``. If
    the directory holds a PEFT adapter, the adapter is applied to its base model. No code from the
    Hub is run. This function needs transformers 5.

    Args:
        name: The name of a model on the Hugging Face Hub, or a directory that ``save_pretrained``
            wrote. The checkpoint may be quantized to 4 bits by bitsandbytes, or to block FP8.
        budget: The memory for weights, as a number of bytes or a size such as ``"2GiB"``.
            Activations do not count against it.
        device: Where the model runs. With a CUDA device, the budget is of that device's memory.
        dtype: The dtype that the model computes in. The default is the checkpoint's dtype. With
            any other, a weight is converted each time that it is loaded.
        model_class: The class to build, such as ``transformers.AutoModel``. The default is the
            class that the checkpoint's ``config.json`` names.
        subfolder: The folder within ``name`` that holds the model.
        train: Whether the weights will be trained, with ``offload_optimizer``. The budget then
            also covers the gradients and the optimizer's state, and the weights are kept in
            float32 whatever dtype the model computes in.
        directory: Where to keep the training state that does not fit in the budget. The default is
            the host's memory. Nothing is left in the directory when the process ends.
        offload_activations: Whether the activations that are saved for the backward pass are kept
            like the training state, and within the same budget.
        process_group: The ranks that share the training state. The default is all ranks.
        **options: The Hub's ``revision``, ``token``, ``cache_dir``, ``local_files_only`` and
            ``force_download``, and settings of the model such as ``attn_implementation``.

    Returns:
        The model, in evaluation mode, with the attribute ``offload_stats``.

    Raises:
        FileNotFoundError: If ``name`` is neither a model's name nor a directory with a model.
        OSError: If ``directory`` has no room for the weights and the gradients.
        TypeError: If an option is unknown, or does not apply to offloading, like ``device_map``.
        ValueError: If the checkpoint is damaged or quantized in another way, the budget cannot hold
            the largest weight, or the device is unavailable.
    """
    import transformers

    if not isinstance(name, str | os.PathLike):
        raise TypeError(
            f"name must be a model's name or directory, not {type(name).__name__}\n"
            "hint: weights are read from disk, so save a loaded model with save_pretrained"
        )
    # Check the arguments first, so that a mistake does not show only after a long download.
    size = bytes_in("budget", budget)
    choose_memory(device)
    training = training_options(train, directory, offload_activations, process_group)
    for key, hint in _UNSUPPORTED_OPTIONS.items():
        if options.pop(key, None):
            raise TypeError(f"offload_pretrained does not take {key}\nhint: {hint}")
    dtype = options.pop("torch_dtype", dtype) or "auto"  # from_pretrained accepts both spellings.

    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    folder = _find_directory(name, subfolder, hub)
    # Like from_pretrained, take an adapter's base from its config, unless the base lies beside it.
    adapter = folder if (folder / _ADAPTER_CONFIG).is_file() else None
    if adapter and not (Path(name).expanduser() / subfolder / "config.json").is_file():
        name = _base_model_name(adapter)
        folder = _find_directory(name, "", {key: hub[key] for key in hub if key != "revision"})
    config = _read_config(folder, name, options)
    quantizer = _choose_quantizer(config, name)
    model_class = model_class or _named_class(config, folder)
    if dtype == "auto":
        dtype = config.dtype or _stored_dtype(folder)

    model = transformers_loading.build_on_meta(model_class, config, dtype, quantizer)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    # PEFT saves this name with an adapter, as the name of its base model.
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    if train:
        _prepare_for_training(model, folder)
    for_training = training._asdict() if training else {}
    offload(model.eval(), folder, budget=size, device=device, train=train, **for_training)
    if quantizer:
        transformers_loading.attach_quantizer(model, quantizer)
    elif hasattr(model.config, "quantization_config"):
        # FP8 weights are dequantized at each read, so to other code the model is not quantized.
        del model.config.quantization_config
    if adapter:
        model.load_adapter(str(adapter))
    return model


def _prepare_for_training(model: Any, folder: Path) -> None:
    """Do as ``from_pretrained`` does: train every weight, and initialize a head that is new."""
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    stored = transformers_loading.convert_checkpoint(model, open_checkpoint(folder))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    known = {id(parameter) for name, parameter in parameters.items() if name in stored}
    for name, head in model.named_children() if model.base_model is not model else ():
        own = set(map(id, head.parameters()))
        if head is not model.base_model and own and not (own & known or [*head.buffers()]):
            transformers_loading.initialize(model, head.to_empty(device="cpu"))
            log.warning("lockstep: %s lacks %s, so its weights start at random", folder, name)


def _find_directory(name: str | os.PathLike[str], subfolder: str, hub: dict[str, Any]) -> Path:
    """Return the local directory of a model, after downloading the model if it is on the Hub."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    path = Path(name).expanduser()
    if isinstance(name, str) and not path.exists():
        files = [PurePosixPath(subfolder, file).as_posix() for file in _FILES_TO_DOWNLOAD]
        with suppress(HFValidationError):
            path = Path(snapshot_download(name, allow_patterns=files, **hub))
    directory = path / subfolder
    if (directory / "config.json").is_file() or (directory / _ADAPTER_CONFIG).is_file():
        return directory
    raise FileNotFoundError(
        f"{Path(name, subfolder)} is neither a model's name nor a directory with a config.json\n"
        f"hint: for a bare safetensors file, {_USE_OFFLOAD}"
    )


def _base_model_name(adapter: Path) -> str:
    with suppress(ValueError, AttributeError):
        if base := json.loads((adapter / _ADAPTER_CONFIG).read_bytes()).get(
            "base_model_name_or_path"
        ):
            return str(base)
    raise ValueError(
        f"{adapter / _ADAPTER_CONFIG} is not JSON with a base_model_name_or_path\n"
        "hint: offload the base model, and give that to peft.PeftModel.from_pretrained"
    )


def _read_config(directory: Path, name: str | os.PathLike[str], settings: dict[str, Any]) -> Any:
    import transformers

    if any(directory.glob("diffusion_pytorch_model*")):
        raise ValueError(
            f"{name} is a model of diffusers, not of transformers\nhint: {_USE_OFFLOAD}"
        )
    config, unused = transformers.AutoConfig.from_pretrained(
        directory, return_unused_kwargs=True, trust_remote_code=False, **settings
    )
    if unknown := [key for key in unused if key in settings]:
        raise TypeError(
            f"{unknown[0]} is neither an argument of offload_pretrained nor a setting of {name}\n"
            f"hint: for more control, {_USE_OFFLOAD}"
        )
    return config


def _choose_quantizer(config: Any, name: str | os.PathLike[str]) -> Any:
    """Return the quantizer for a 4-bit checkpoint, or None for a plain one or one in block FP8."""
    scheme = getattr(config, "quantization_config", None)
    if not scheme or fp8.block_size(config):
        return None
    method = scheme.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes" and scheme.get("load_in_4bit"):
        return transformers_loading.make_quantizer(scheme)
    method = {"bitsandbytes": "8-bit bitsandbytes", "fp8": "FP8 without blocks"}.get(method, method)
    raise ValueError(
        f"{name} is quantized with {method}, which cannot be offloaded\n"
        "hint: use a checkpoint in 4-bit bitsandbytes or block FP8, or one that is not quantized"
    )


def _named_class(config: Any, directory: Path) -> Any:
    import transformers

    if found := getattr(transformers, (config.architectures or [""])[0], None):
        return found
    raise ValueError(
        f"{directory / 'config.json'} names no class of transformers in architectures\n"
        "hint: pass model_class, such as transformers.AutoModelForCausalLM"
    )


def _stored_dtype(directory: Path) -> torch.dtype:
    """Return the first floating-point dtype of at least 16 bits that the checkpoint holds."""
    dtypes = (dtype for stored in open_checkpoint(directory).values() for dtype in stored.dtypes)
    wide = (dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1)
    return next(wide, torch.get_default_dtype())
