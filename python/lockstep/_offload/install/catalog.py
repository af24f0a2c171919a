"""Decides what each of a model's parameters becomes, without changing the model."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch

from lockstep._offload.checkpoint import fp8
from lockstep._offload.checkpoint.listing import open_checkpoint
from lockstep._offload.checkpoint.stored import StoredTensor
from lockstep._offload.install import fourbit
from lockstep._offload.install.fourbit import FourBitState
from lockstep._offload.install.match import match, missing_parameters_error
from lockstep._offload.memory.devices import Memory
from lockstep._offload.weight import ExpertLayer, ModelWeights, Weight
from lockstep._upstream import transformers_loading
from lockstep._upstream.bitsandbytes import ABSMAX, is_four_bit_layer, may_repack
from lockstep._upstream.transformers_loading import is_transformers_model


class Catalog:
    """Matches a model's parameters with a checkpoint, and makes a ``Weight`` for each.

    Args:
        model: The model, which is only read.
        parameters: The model's parameters that are on the meta device, under all their names.
        path: The checkpoint.
        memory: The kind of memory that the arena will be in, which decides the sizes of slots.
        device: Where the model will run.

    Attributes:
        weights: The parameters to offload, by name. Tied names share one ``Weight``.
        resident: The values of the parameters that stay in memory, by name. These are the empty
            parameters, and the biases of 4-bit layers, which bitsandbytes converts in place.
        four_bit_states: The state of each 4-bit layer, by the layer's name.
        reserved: How many bytes the resident parameters, scales and states take from the budget.
        stored: The checkpoint's tensors, under the names that the model has for them.

    Raises:
        ValueError: If the checkpoint lacks a parameter, or has it in another shape.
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
        self.four_bit_states: dict[str, FourBitState] = {}
        self.reserved = 0

        checkpoint = open_checkpoint(path)
        self._as_in_files = set(checkpoint.values())
        self._fp8_block = fp8.block_size(getattr(model, "config", None))
        self._fp8_scales = self._converted(fp8.pop_scales(checkpoint)) if self._fp8_block else {}
        self._four_bit_fields = fourbit.pop_states(checkpoint)
        self.stored = self._converted(checkpoint)

        wanted = {name: self._as_in_arena(name, value) for name, value in parameters.items()}
        sources = match(wanted, self.stored, path)
        if missing := [name for name in parameters if name not in sources]:
            unused = [name for name in self.stored if name not in sources]
            raise missing_parameters_error(missing, unused, path)

        by_source: dict[StoredTensor, Weight] = {}
        for name, source in sources.items():
            if self._stays_in_memory(name, source):
                self.resident[name] = source.read(wanted[name].dtype)
                self.reserved += self.resident[name].nbytes
                continue
            if source not in by_source:
                scales = self._read_fp8_scales(name, source, parameters[name].dtype)
                by_source[source] = self._make_weight(name, source, wanted[name].dtype, scales)
            self.weights[name] = by_source[source]
        self._add_repacked_weights()

    def grouped_weights(self) -> ModelWeights:
        """Group the weights by how much of each an operator reads."""
        layers = self._expert_layers()
        stacks = {stack for layer in layers for stack in layer.stacks}
        dense = [layer.absmax for layer in self.four_bit_states.values()]
        for name, weight in self.weights.items():
            if weight not in stacks and not isinstance(self._module_of(name), torch.nn.Embedding):
                dense.append(weight)
        # An embedding that is tied to the output head is not among these, since the head is dense.
        tables = set(self.weights.values()) - stacks - set(dense)
        repacked = [state.repacked for state in self.four_bit_states.values() if state.repacked]
        return ModelWeights(list(dict.fromkeys(dense)), list(tables), layers, repacked)

    def _add_repacked_weights(self) -> None:
        """Give a second weight to each 4-bit layer that bitsandbytes would repack for inference."""
        states = {
            name: state
            for name, state in self.four_bit_states.items()
            if self._device.type == "cpu" and may_repack(self._model.get_submodule(name))
        }
        if states:
            places = fourbit.reserve_repacked(list(states.values()))
            for (name, state), stored in zip(states.items(), places, strict=False):
                state.repacked = self._make_weight(f"{name}.weight.repacked", stored, torch.uint8)

    def _converted(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        if is_transformers_model(self._model):
            return transformers_loading.convert_checkpoint(self._model, tensors)
        return tensors

    def _module_of(self, parameter_name: str) -> torch.nn.Module:
        return self._model.get_submodule(parameter_name.rpartition(".")[0])

    def _stays_in_memory(self, name: str, source: StoredTensor) -> bool:
        is_four_bit_bias = name.endswith(".bias") and is_four_bit_layer(self._module_of(name))
        return is_four_bit_bias or not source.extents

    def _make_weight(
        self,
        name: str,
        stored: StoredTensor,
        dtype: torch.dtype,
        scales: fp8.BlockScales | None = None,
    ) -> Weight:
        return Weight(name, stored, dtype, self._memory.slot_size(stored, dtype), scales)

    def _as_in_arena(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        """Return a parameter with the shape and dtype that this one will have in the arena.

        The two differ only for a quantized weight. For a 4-bit weight, this also reads its state.
        """
        source = self.stored.get(name)
        if source in self._four_bit_fields and is_four_bit_layer(self._module_of(name)):
            fields = self._four_bit_fields[source]
            state = fourbit.read_state(fields, self._device)
            if state.shape != parameter.shape:
                return parameter  # match() then refuses the weight for its shape.
            absmax = self._make_weight(f"{name}.{ABSMAX}", fields[ABSMAX], fields[ABSMAX].dtype)
            self.four_bit_states[name.rpartition(".")[0]] = FourBitState(state, absmax)
            self.reserved += sum(field.nbytes for field in fields.values()) - absmax.stored.nbytes
            return _meta_parameter(source.shape, source.dtype)
        if source is not None and name in self._fp8_scales:
            return _meta_parameter(parameter.shape, source.dtype)
        return parameter

    def _read_fp8_scales(
        self, name: str, source: StoredTensor, dtype: torch.dtype
    ) -> fp8.BlockScales | None:
        block, scales = self._fp8_block, self._fp8_scales.get(name)
        if block is None or scales is None:
            return None
        if not fp8.is_block_fp8(source, scales, block, rearranged=source not in self._as_in_files):
            raise ValueError(
                f"{self._path}: {name} is {source.dtype} of the shape {tuple(source.shape)}, with "
                f"{tuple(scales.shape)} scales, which is not FP8 in blocks of {block}\n"
                "hint: use the checkpoint that this one was quantized from"
            )
        values = fp8.read_scales(scales).to(self._device)
        self.reserved += values.nbytes
        return fp8.BlockScales(values, block, dtype)

    def _expert_layers(self) -> list[ExpertLayer]:
        """Find the stacks: 3-D weights whose first size is their module's ``num_experts``."""
        stacks: dict[torch.nn.Module, list[Weight]] = defaultdict(list)
        for name, weight in self.weights.items():
            module, shape = self._module_of(name), weight.stored.shape
            is_stack = len(shape) == 3 and shape[0] == getattr(module, "num_experts", None)
            if is_stack and name == weight.name:  # A tied stack belongs to its first module.
                stacks[module].append(weight)
        if stacks and is_transformers_model(self._model):
            transformers_loading.require_grouped_mm_fallback()
        return [
            ExpertLayer(tuple(group), list(zip(*map(self._slices, group), strict=True)))
            for group in stacks.values()
        ]

    def _slices(self, stack: Weight) -> list[Weight]:
        return [
            self._make_weight(
                f"{stack.name}[{expert}]",
                stack.stored.rows([expert]),
                stack.dtype,
                stack.scales and stack.scales.of_expert(expert),
            )
            for expert in range(stack.stored.shape[0])
        ]


def _meta_parameter(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
