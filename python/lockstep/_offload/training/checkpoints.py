"""Saves a training state as one file, and loads that file on any number of ranks.

docs/formats.md describes the file. It holds whole tensors, so it does not depend on the ranks, the
budget or the device of the run that wrote it.
"""

import io
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep._offload.checkpoint.listing import open_checkpoint
from lockstep._offload.checkpoint.stored import StoredTensor
from lockstep._offload.training.layout import Shard
from lockstep._offload.training.parameter import TrainedTensor
from lockstep._offload.training.saving import first_rank_writing, meta, wait_to_save
from lockstep._offload.training.source import TrainingSource
from lockstep._offload.training.state import WEIGHTS
from lockstep._offload.training.updates import State, UpdateRule, options_of

FORMAT, VERSION = "lockstep.training", 1


def save(
    optimizer: torch.optim.Optimizer,
    source: TrainingSource,
    rule: UpdateRule,
    path: Path,
    extra: Any,
) -> None:
    """Write a checkpoint, in which the last step's update has been applied."""
    ranks, state = source.ranks, source.state
    wait_to_save(source, "save_checkpoint")
    with source.changing(), state.cache.unplanned():
        for layer in state.layers:
            state.bring_up_to_date(layer)
    record = ranks.channel.together(lambda: _encode(_record(optimizer, source, rule, extra)))
    keys = _keys(state.shards.values())
    layouts = {key: meta(s.weight.stored.shape, state.dtype) for (s, _), key in keys.items()}
    with first_rank_writing(ranks, path, layouts | {FORMAT: record}, {"format": FORMAT}) as file:
        if file:
            file.write(FORMAT, record)
        for layer in state.layers:
            for _, (shard, in_shard, *_), name, values in state.parts(layer, keys):
                by_rank = ranks.gather([values])[0].view(ranks.size, -1)
                for rank, part in enumerate(by_rank):
                    start = rank * shard.size + in_shard.start
                    real = part[: max(shard.weight.stored.shape.numel() - start, 0)]
                    if file and len(real):
                        file.write(keys[shard, name], real, start)


def load(
    optimizer: torch.optim.Optimizer, source: TrainingSource, rule: UpdateRule, path: Path
) -> Any:
    """Restore a checkpoint, and return its ``extra``. A refused file changes nothing."""
    state = source.state
    source.wait_for_ranks("load_checkpoint")
    record, tensors = source.ranks.channel.together(lambda: _read(optimizer, source, rule, path))
    moments = {shard: record["moments"][shard.weight.name] for shard in state.shards.values()}
    wanted = {shard.weight: names for shard, names in moments.items() if names}
    source.ranks.channel.together(lambda: state.reserve_moments(wanted))

    with source.changing():
        in_memory = _tensors_in_memory(optimizer, source)
        for name, values in record["tensors"].items():
            in_memory[name].copy_(values)
        for shard, names in moments.items():
            shard.update, shard.moments, shard.scalars = None, names, {}
            state.clear_gradient(shard)
        for group, saved in zip(optimizer.param_groups, record["groups"], strict=True):
            group.update(saved["options"])
            example = rule.example_state(saved["options"])
            for parameter, entries in zip(group["params"], saved["states"], strict=True):
                entries = {name: _placed(v, example.get(name)) for name, v in entries.items()}
                if isinstance(parameter, TrainedTensor):
                    state.shards[parameter.weight].scalars = entries
                else:
                    optimizer.state[parameter], parameter.grad = entries, None
        for layer in state.layers:
            state.fill(layer, {part: tensors[key] for part, key in _keys(layer.shards).items()})
    return record["extra"]


def _keys(shards: Iterable[Shard]) -> dict[tuple[Shard, str], str]:
    """Return the names in the file of the master weights and the moments of some shards."""
    return {(s, name): _key(s.weight.name, name) for s in shards for name in (WEIGHTS, *s.moments)}


def _key(weight: str, name: str) -> str:
    return weight if name == WEIGHTS else f"{weight}:{name}"


def _record(
    optimizer: torch.optim.Optimizer, source: TrainingSource, rule: UpdateRule, extra: Any
) -> State:
    """Return all of a checkpoint but the offloaded tensors."""
    shards = source.state.shards

    def state_of(parameter: Tensor) -> State:
        if isinstance(parameter, TrainedTensor):
            return shards[parameter.weight].scalars
        return dict(optimizer.state[parameter])

    groups = [
        {
            "options": options_of(group),
            "parameters": names,
            "states": [state_of(parameter) for parameter in group["params"]],
        }
        for group, names in zip(optimizer.param_groups, _names(optimizer), strict=True)
    ]
    return {
        "version": VERSION,
        "optimizer": rule.name,
        "groups": groups,
        "moments": {weight.name: shard.moments for weight, shard in shards.items()},
        "tensors": _tensors_in_memory(optimizer, source),
        "extra": extra,
    }


def _names(optimizer: torch.optim.Optimizer) -> list[list[str]]:
    """Name the parameters of each group. An ordinary parameter is known only by its place."""
    return [
        [
            p.weight.name
            if isinstance(p, TrainedTensor)
            else f"parameter {index} of group {number}"
            for index, p in enumerate(group["params"])
        ]
        for number, group in enumerate(optimizer.param_groups)
    ]


def _tensors_in_memory(optimizer: torch.optim.Optimizer, source: TrainingSource) -> State:
    """Return the model's persistent buffers and the optimizer's ordinary parameters, by name."""
    buffers = dict(source.model.named_buffers())
    tensors = {name: buffers[name] for name in source.model.state_dict() if name in buffers}
    for group, names in zip(optimizer.param_groups, _names(optimizer), strict=True):
        tensors |= zip(names, group["params"], strict=True)
    return {name: t.detach() for name, t in tensors.items() if not isinstance(t, TrainedTensor)}


def _placed(value: Any, example: Any) -> Any:
    """Move an entry of an optimizer's state to the device on which the optimizer keeps it."""
    return value.to(example.device) if torch.is_tensor(value) and example is not None else value


def _encode(record: State) -> Tensor:
    torch.save(record, buffer := io.BytesIO())
    try:
        _decode(buffer.getvalue())
    except pickle.UnpicklingError as error:
        raise TypeError(
            "extra or an option of the optimizer holds an object that could not be loaded safely\n"
            "hint: use only tensors, numbers, strings and containers of them"
        ) from error
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def _decode(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def _read(
    optimizer: torch.optim.Optimizer, source: TrainingSource, rule: UpdateRule, path: Path
) -> tuple[State, dict[str, StoredTensor]]:
    """Open a checkpoint, and check that it is of this model and this optimizer."""
    if not path.is_file():
        raise FileNotFoundError(
            f"the checkpoint {path} is not a file\nhint: give the path that save_checkpoint got"
        )
    tensors = open_checkpoint(path)
    if FORMAT not in tensors:
        raise ValueError(
            f"{path} was not written by save_checkpoint\n"
            "hint: to start from saved weights, give their directory to offload_pretrained"
        )
    try:
        record = _decode(tensors[FORMAT].read(torch.uint8).numpy().tobytes())
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise _damaged(path, f"its entry {FORMAT} cannot be read") from error
    if record["version"] != VERSION:
        raise ValueError(
            f"{path} has version {record['version']} of {FORMAT}, and not version {VERSION}\n"
            "hint: upgrade Lockstep"
        )
    for weight, moments in record["moments"].items():
        for key in (_key(weight, name) for name in (WEIGHTS, *moments)):
            if key not in tensors or tensors[key].shape != tensors[weight].shape:
                raise _damaged(path, f"{key} is missing or has the wrong shape")
    saved = _facts(record, {name: tensors[name].shape for name in record["moments"]})
    shapes = {weight.name: weight.stored.shape for weight in source.state.shards}
    own = _facts(_record(optimizer, source, rule, None), shapes)
    for fact in own | saved:
        if own.get(fact) != saved.get(fact):
            raise ValueError(
                f"{fact} is {saved.get(fact, 'missing')} in {path}, "
                f"but {own.get(fact, 'missing')} in this run\n"
                "hint: build the model, the optimizer and its groups as the saved run did"
            )
    return record, tensors


def _damaged(path: Path, problem: str) -> ValueError:
    return ValueError(f"{path} is damaged: {problem}\nhint: resume from an earlier checkpoint")


def _facts(record: State, shapes: dict[str, torch.Size]) -> State:
    """Return what must be equal in a checkpoint and in the run that loads it."""
    shapes = shapes | {name: tensor.shape for name, tensor in record["tensors"].items()}
    facts = {"the optimizer": record["optimizer"], "the number of groups": len(record["groups"])}
    facts |= {f"the shape of {name}": tuple(shape) for name, shape in shapes.items()}
    for number, group in enumerate(record["groups"]):
        for index, name in enumerate(group["parameters"]):
            facts[f"parameter {index} of group {number}"] = name
    return facts
