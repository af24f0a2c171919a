"""Lists the tensors of a safetensors file or of a Hugging Face directory."""

import json
from math import prod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from lockstep._offload.checkpoint.file import File
from lockstep._offload.checkpoint.stored import Extent, StoredTensor

_INDEX = "model.safetensors.index.json"
# The names that transformers and diffusers look for in a directory, in their order of preference.
_USUAL_NAMES = (
    "model.safetensors",
    _INDEX,
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)
_TORCH_SAVE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")
HEADER_SIZE_BYTES = 8  # A safetensors file starts with the size of its JSON header.
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
if hasattr(torch, "float8_e8m0fnu"):  # Before torch 2.7, such a file is refused by name.
    DTYPES["F8_E8M0"] = torch.float8_e8m0fnu


def open_checkpoint(path: Path) -> dict[str, StoredTensor]:
    """List the tensors of a checkpoint by name, without reading their values.

    Args:
        path: A safetensors file, an index of shards, or a directory that holds either.
    """
    if not path.exists():
        raise FileNotFoundError(
            f"the checkpoint {path} does not exist\n"
            "hint: give a safetensors file or a directory; offload_pretrained takes a model's name"
        )
    if path.is_dir():
        path = _choose_file(path)
    return _open_shards(path) if path.suffix == ".json" else _open_file(path)


def _choose_file(directory: Path) -> Path:
    for pattern in [*_USUAL_NAMES, "*.safetensors.index.json", "*.safetensors"]:
        found = sorted(directory.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"{directory} has {found[0].name} and {found[1].name}, and no {_INDEX}\n"
                "hint: give the one file that holds the model, or the index of its shards"
            )
    if folders := sorted({file.parent.name for file in directory.glob("*/*.safetensors")}):
        raise FileNotFoundError(
            f"{directory} has its safetensors files in subfolders: {', '.join(folders)}\n"
            "hint: give the one that holds the model"
        )
    raise FileNotFoundError(
        f"{directory} has no safetensors file\n"
        "hint: convert other formats by saving the model with save_pretrained or safetensors"
    )


def _open_shards(index: Path) -> dict[str, StoredTensor]:
    try:
        paths = {
            name: index.parent / shard
            for name, shard in json.loads(index.read_bytes())["weight_map"].items()
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{index} is not JSON with a weight_map from tensors to files: {error!r}\n"
            "hint: download or save the checkpoint again"
        ) from None
    shards: dict[Path, dict[str, StoredTensor]] = {}
    for name, path in paths.items():
        if path not in shards:
            shards[path] = _open_file(path) if path.is_file() else {}
        if name not in shards[path]:
            fault = "does not hold it" if path.is_file() else "is missing"
            raise ValueError(
                f"{index} puts {name} in {path.name}, which {fault}\n"
                "hint: download or save the checkpoint again"
            )
    return {name: shards[path][name] for name, path in paths.items()}


def _open_file(path: Path) -> dict[str, StoredTensor]:
    file = File(path)
    try:
        # The library validates the header. It does not say where tensors lie, so the header is
        # parsed again below.
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        if path.suffix in _TORCH_SAVE_SUFFIXES:
            raise ValueError(
                f"{path} is not a safetensors file\n"
                "hint: convert it once, with safetensors.torch.save_model or save_pretrained"
            ) from None
        raise ValueError(
            f"{path} is cut short, or is not a safetensors file: {error}\n"
            "hint: download or save it again; in a git clone, run git lfs pull"
        ) from None
    size = bytearray(HEADER_SIZE_BYTES)
    file.read(0, memoryview(size))
    header = bytearray(int.from_bytes(size, "little"))
    file.read(len(size), memoryview(header))

    tensors = {}
    for name, entry in json.loads(header).items():
        if name == "__metadata__":
            continue
        if entry["dtype"] not in DTYPES:
            raise ValueError(
                f"{path}: {name} has the dtype {entry['dtype']}, which cannot be offloaded\n"
                "hint: use a checkpoint that is not quantized"
            )
        start = len(size) + len(header) + entry["data_offsets"][0]
        extent = Extent(file, start, prod(entry["shape"]), DTYPES[entry["dtype"]])
        tensors[name] = StoredTensor(entry["shape"], [extent])
    return tensors
