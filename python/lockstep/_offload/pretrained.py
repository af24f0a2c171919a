"""Builds and offloads a transformers model from its name."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from lockstep._offload import fp8
from lockstep._offload.checkpoint import open_checkpoint
from lockstep._offload.install import offload
from lockstep._offload.memory import choose_memory
from lockstep._planner import bytes_in

_ADAPTER = "adapter_config.json"
_FILES = [
    _ADAPTER,
    "adapter_model.*",
    "config.json",
    "generation_config.json",
    "model*.safetensors*",
]
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_BY_HAND = "build the model on the meta device and call offload"
_INSTEAD = {  # of arguments that from_pretrained takes
    "device_map": "leave it out; budget says how much is in memory, and device where",
    "gguf_file": "use a safetensors checkpoint",
    "low_cpu_mem_usage": "leave it out; no weight is read until it is needed",
    "max_memory": "give budget instead",
    "offload_folder": "leave it out; weights are read from the checkpoint itself",
    "proxies": "set HTTPS_PROXY instead",
    "quantization_config": "quantize it once with from_pretrained, save it, and offload that",
    "trust_remote_code": f"leave it out, or for a model with its own code, {_BY_HAND}",
}


@torch.inference_mode(False)
def offload_pretrained(
    name: str | os.PathLike[str],
    *,
    budget: int | str,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | str = "auto",
    model_class: Any = None,
    subfolder: str = "",
    **options: Any,
) -> Any:
    """Return what ``from_pretrained`` would, with at most ``budget`` bytes of it in memory.

    Args:
        name: A model on the Hugging Face Hub, or a directory written by ``save_pretrained``.
        budget: Bytes, or a size such as ``"2GiB"``. See ``offload``.
        device: Where the model runs.
        dtype: By default the checkpoint's. Weights are converted to another at each load.
        model_class: Such as ``AutoModel``. By default the class that the checkpoint names.
        subfolder: Where the model lies within ``name``.
        options: The Hub's ``revision``, ``token``, ``cache_dir``, ``local_files_only`` and
            ``force_download``, and changes to the configuration such as ``attn_implementation``.
    """
    import transformers

    if not isinstance(name, str | os.PathLike):
        raise TypeError(
            f"name must be a model's name or directory, not {type(name).__name__}\n"
            "hint: weights are read from disk, so save a loaded model with save_pretrained"
        )
    size = bytes_in("budget", budget)  # these before a long download
    choose_memory(device)
    for key, hint in _INSTEAD.items():
        if options.pop(key, None):
            raise TypeError(f"offload_pretrained does not take {key}\nhint: {hint}")
    dtype = options.pop("torch_dtype", dtype) or "auto"  # its name before transformers 5

    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    directory = _find(name, subfolder, hub)
    adapter = directory if (directory / _ADAPTER).is_file() else None
    if adapter and not (Path(name).expanduser() / subfolder / "config.json").is_file():
        name = _base_of(adapter)  # as from_pretrained does, unless a local base lies beside it
        directory = _find(name, "", {key: hub[key] for key in hub if key != "revision"})
    config = _configure(directory, name, options)
    quantizer = _quantizer(config, name)
    model_class = model_class or _named_class(config, directory)
    if dtype == "auto":
        dtype = config.dtype or _stored_dtype(directory)

    build = getattr(model_class, "from_config", None) or model_class._from_config
    with torch.device("meta"):
        model = build(config, dtype=dtype)
        if quantizer:
            quantizer.preprocess_model(model=model, dtype=model.config.dtype, device_map=None)
    for pattern, kept in model._get_dtype_plan(model.config.dtype).items():  # such as T5's wo
        for key, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), key) and tensor.is_floating_point():
                tensor.data = tensor.data.to(kept)
    if model.can_generate() and (directory / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(directory)
    model.name_or_path = model.config.name_or_path = os.fspath(name)  # PEFT saves it with adapters
    offload(model.eval(), directory, budget=size, device=device)
    if quantizer:
        model.hf_quantizer = quantizer
        quantizer.postprocess_model(model)
    elif hasattr(model.config, "quantization_config"):
        del model.config.quantization_config  # to all but the arena, FP8 is dequantized
    if adapter:
        model.load_adapter(str(adapter))
    return model


def _find(name: str | os.PathLike[str], subfolder: str, hub: dict[str, Any]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    path = Path(name).expanduser()
    if isinstance(name, str) and not path.exists():
        files = [PurePosixPath(subfolder, file).as_posix() for file in _FILES]
        with suppress(HFValidationError):
            path = Path(snapshot_download(name, allow_patterns=files, **hub))
    directory = path / subfolder
    if (directory / "config.json").is_file() or (directory / _ADAPTER).is_file():
        return directory
    raise FileNotFoundError(
        f"{Path(name, subfolder)} is neither a model's name nor a directory with a config.json\n"
        f"hint: for a bare safetensors file, {_BY_HAND}"
    )


def _base_of(adapter: Path) -> str:
    with suppress(ValueError, AttributeError):
        if base := json.loads((adapter / _ADAPTER).read_bytes()).get("base_model_name_or_path"):
            return str(base)
    raise ValueError(
        f"{adapter / _ADAPTER} is not JSON with a base_model_name_or_path\n"
        "hint: offload the base model, and give that to peft.PeftModel.from_pretrained"
    )


def _configure(directory: Path, name: str | os.PathLike[str], settings: dict[str, Any]) -> Any:
    import transformers

    if any(directory.glob("diffusion_pytorch_model*")):
        raise ValueError(f"{name} is a model of diffusers, not of transformers\nhint: {_BY_HAND}")
    config, unused = transformers.AutoConfig.from_pretrained(
        directory, return_unused_kwargs=True, trust_remote_code=False, **settings
    )
    if unknown := [key for key in unused if key in settings]:
        raise TypeError(
            f"{unknown[0]} is neither an argument of offload_pretrained nor a setting of {name}\n"
            f"hint: for more control, {_BY_HAND}"
        )
    return config


def _quantizer(config: Any, name: str | os.PathLike[str]) -> Any:
    """Return what puts in the layers of a 4-bit model. FP8 needs none, and the rest is refused."""
    from transformers.quantizers.auto import AutoHfQuantizer

    scheme = getattr(config, "quantization_config", None)
    if not scheme or fp8.block_of(config):
        return None
    method = scheme.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes" and scheme.get("load_in_4bit"):
        quantizer = AutoHfQuantizer.from_config(scheme, pre_quantized=True)
        quantizer.validate_environment()
        return quantizer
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
    dtypes = (run.dtype for stored in open_checkpoint(directory).values() for run in stored.runs)
    wide = (dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1)
    return next(wide, torch.get_default_dtype())
