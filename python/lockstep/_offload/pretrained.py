"""Builds and offloads a transformers model from its name."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from lockstep._offload.budget import parse_budget
from lockstep._offload.checkpoint import open_checkpoint
from lockstep._offload.install import offload

_FILES = ["config.json", "generation_config.json", "model*.safetensors*"]


@torch.inference_mode(False)
def offload_pretrained(
    name: str | os.PathLike[str],
    *,
    budget: int | str,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | str = "auto",
    model_class: Any = None,
    revision: str | None = None,
    **options: Any,
) -> Any:
    """Return what ``from_pretrained`` would, with at most ``budget`` bytes of it in memory.

    Args:
        name: A model on the Hugging Face Hub, or a folder written by ``save_pretrained``.
        budget: Bytes, or a size such as ``"2GiB"``. See ``offload``.
        device: Where the model runs.
        dtype: By default the checkpoint's. Weights are converted to another at each load.
        model_class: Such as ``AutoModel``. By default the class that the checkpoint names.
        revision: A branch, tag or commit on the Hub.
        options: Changes to the model's configuration, such as ``attn_implementation``.
    """
    import transformers

    size = parse_budget(budget)  # before a long download
    folder = _find(name, revision)
    config, unknown = transformers.AutoConfig.from_pretrained(
        folder, return_unused_kwargs=True, trust_remote_code=False, **options
    )
    if unknown := [key for key in unknown if key in options]:
        raise TypeError(
            f"{unknown[0]} is neither an argument of offload_pretrained nor a setting of {name}\n"
            "hint: for more control, build the model on the meta device and call offload"
        )
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantized\nhint: use a checkpoint that is not quantized")
    if model_class is None:
        architecture = (config.architectures or [""])[0]
        model_class = getattr(transformers, architecture, None)
        if model_class is None:
            raise ValueError(
                f"{folder / 'config.json'} names no class of transformers in architectures\n"
                "hint: pass model_class, such as transformers.AutoModelForCausalLM"
            )
    if dtype == "auto":
        dtype = config.dtype or _stored_dtype(folder)

    build = getattr(model_class, "from_config", None) or model_class._from_config
    with torch.device("meta"):
        model = build(config, dtype=dtype)
    for pattern, kept in model._get_dtype_plan(model.config.dtype).items():  # such as T5's wo
        for key, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), key):
                tensor.data = tensor.data.to(kept)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = os.fspath(name)  # PEFT saves it with adapters
    return offload(model.eval(), folder, budget=size, device=device)


def _find(name: str | os.PathLike[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        return path
    if isinstance(name, str) and not path.exists():
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=_FILES))
        except HFValidationError:
            pass
    raise FileNotFoundError(
        f"{name} is neither a model's name nor a folder with a config.json\n"
        "hint: for a bare safetensors file, build the model on the meta device and call offload"
    )


def _stored_dtype(folder: Path) -> torch.dtype:
    dtypes = (run.dtype for stored in open_checkpoint(folder).values() for run in stored.runs)
    return next((dtype for dtype in dtypes if dtype.is_floating_point), torch.get_default_dtype())
