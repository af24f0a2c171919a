"""Works out what each of a model's parameters becomes, without changing the model."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lockstep._model.info import is_pretrained
from lockstep._offload import fourbit, fp8, huggingface
from lockstep._offload.checkpoint import open_checkpoint
from lockstep._offload.match import match, missing_parameters
from lockstep._offload.memory import Memory
from lockstep._offload.stored import Stored
from lockstep._offload.weight import Contents, Layer, Weight


class Packed(NamedTuple):
    """What a 4-bit layer has beside its weight."""

    state: Any
    absmax: Weight


class Catalog:
    """By the names of the ``parameters`` on the meta device. Tied names share one value.

    Attributes:
        weights: Those that are offloaded.
        resident: Those that stay in memory: empty ones, and the biases that bitsandbytes converts.
        packed: By the names of 4-bit layers.
        reserved: The bytes that all this keeps in memory.
        stored: The checkpoint, under the model's names.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        parameters: Mapping[str, torch.Tensor],
        path: Path,
        memory: type[Memory],
        device: torch.device,
    ) -> None:
        self._model, self._path, self._memory, self._device = model, path, memory, device
        self.weights: dict[str, Weight] = {}
        self.resident: dict[str, torch.Tensor] = {}
        self.packed: dict[str, Packed] = {}
        self.reserved = 0

        checkpoint = open_checkpoint(path)
        self._own = set(checkpoint.values())
        self._block = fp8.block_of(getattr(model, "config", None))
        self._scales = self._renamed(fp8.take_scales(checkpoint)) if self._block else {}
        self._states = fourbit.take_states(checkpoint)
        self.stored = self._renamed(checkpoint)

        wanted = {name: self._as_held(name, value) for name, value in parameters.items()}
        sources = match(wanted, self.stored, path)
        if missing := [name for name in parameters if name not in sources]:
            raise missing_parameters(missing, [n for n in self.stored if n not in sources], path)
        made: dict[Stored, Weight] = {}
        for name, source in sources.items():
            if not source.runs or (name.endswith(".bias") and fourbit.is_layer(self._owner(name))):
                self.resident[name] = source.read(wanted[name].dtype)
                self.reserved += self.resident[name].nbytes
                continue
            if source not in made:
                scales = self._read_scales(name, source, parameters[name].dtype)
                made[source] = self._weight(name, source, wanted[name].dtype, scales)
            self.weights[name] = made[source]

    def contents(self) -> Contents:
        layers = self._find_layers()
        stacks = {stack for layer in layers for stack in layer.stacks}
        whole = [packed.absmax for packed in self.packed.values()]
        for name, weight in self.weights.items():
            if weight not in stacks and not isinstance(self._owner(name), torch.nn.Embedding):
                whole.append(weight)
        tables = set(self.weights.values()) - stacks - set(whole)
        return Contents(list(dict.fromkeys(whole)), list(tables), layers)

    def _renamed(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        known = is_pretrained(self._model)
        return huggingface.convert(self._model, tensors) if known else tensors

    def _owner(self, name: str) -> torch.nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])

    def _weight(
        self, name: str, stored: Stored, dtype: torch.dtype, scales: fp8.Scales | None = None
    ) -> Weight:
        return Weight(name, stored, dtype, self._memory.slot_size(stored, dtype), scales)

    def _as_held(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        """Return a parameter with the shape and dtype that it will have in the arena."""
        source = self.stored.get(name)
        if source in self._states and fourbit.is_layer(self._owner(name)):
            fields = self._states[source]
            state = fourbit.read_state(fields, self._device)
            if state.shape != parameter.shape:
                return parameter  # for match to refuse
            absmax = self._weight(f"{name}.absmax", fields["absmax"], fields["absmax"].dtype)
            self.packed[name.rpartition(".")[0]] = Packed(state, absmax)
            self.reserved += sum(field.nbytes for field in fields.values()) - absmax.stored.nbytes
            return _like(source.shape, source.dtype)
        if source is not None and name in self._scales:
            return _like(parameter.shape, source.dtype)
        return parameter

    def _read_scales(self, name: str, source: Stored, dtype: torch.dtype) -> fp8.Scales | None:
        if self._block is None or (scales := self._scales.get(name)) is None:
            return None
        if not fp8.fits(source, scales, self._block, own=source in self._own):
            raise ValueError(
                f"{self._path}: {name} is {source.dtype} of the shape {tuple(source.shape)}, with "
                f"{tuple(scales.shape)} scales, which is not FP8 in blocks of {self._block}\n"
                "hint: use the checkpoint that this one was quantized from"
            )
        values = scales.read(torch.float32).to(self._device)
        self.reserved += values.nbytes
        return fp8.Scales(values, self._block, dtype)

    def _find_layers(self) -> list[Layer]:
        stacks: dict[torch.nn.Module, list[Weight]] = defaultdict(list)
        for name, weight in self.weights.items():
            owner, shape = self._owner(name), weight.stored.shape
            counted = len(shape) == 3 and shape[0] == getattr(owner, "num_experts", None)
            if counted and name == weight.name:
                stacks[owner].append(weight)
        return [
            Layer(tuple(group), list(zip(*map(self._parts, group), strict=True)))
            for group in stacks.values()
        ]

    def _parts(self, stack: Weight) -> list[Weight]:
        return [
            self._weight(
                f"{stack.name}[{expert}]",
                stack.stored.rows([expert]),
                stack.dtype,
                stack.scales and stack.scales.of_expert(expert),
            )
            for expert in range(stack.stored.shape[0])
        ]


def _like(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
