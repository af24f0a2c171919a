"""Opens the layers that a model's operators read, and takes the gradients that autograd makes."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lockstep import _interrupts as interrupts
from lockstep._distributed import world
from lockstep._offload.placement.calls import CallCounter
from lockstep._offload.placement.plan import Access, Plan
from lockstep._offload.source import Result, WeightSource
from lockstep._offload.training.activations import Activations
from lockstep._offload.training.arena import StateChunk, tensor_at
from lockstep._offload.training.layout import Layer, group_by_layer
from lockstep._offload.training.ranks import END_OF_PASS, Ranks, Requests, require_one_point
from lockstep._offload.training.state import ShardedState
from lockstep._offload.training.turns import wait_for_layers
from lockstep._offload.weight import OffloadStats, Step, Weight
from lockstep._upstream.torch.autograd import after_backward, backward_number

# A layer's backward pass, with recomputation, takes about this many times as long as its forward.
_BACKWARD_WORK = 3


class TrainingOptions(NamedTuple):
    """The arguments of ``offload`` that apply only with ``train=True``."""

    directory: Path | None
    offload_activations: bool
    process_group: "dist.ProcessGroup | None"


class TrainingSource(WeightSource):
    """Serves the weights of one model from its training state.

    Args:
        reserved: How many bytes of the budget go to buffers.

    Attributes:
        calls: Tells this object where each call of the model begins and ends.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, Weight],
        device: torch.device,
        budget: int,
        reserved: int,
        options: TrainingOptions,
    ) -> None:
        self.device, self.stats, self.calls = device, OffloadStats(), CallCounter(self._around_call)
        self._is_interleaving = self._is_dry_run = False
        self._model, self._groups = weakref.ref(model), group_by_layer(model, weights)
        self.budget, self._reserved = budget, reserved
        self._options = options
        self._lock = threading.RLock()
        self._is_changing = False
        self._open: tuple[Layer, ...] = ()
        self._gathered: dict[Weight, Tensor] = {}  # With several ranks, the open layers' weights.
        self._arrived: dict[Weight, Tensor] = {}  # The gradients that are not in the state yet.
        self._backward: int | None = None
        self._last_call_had_gradients = True
        # Under a launcher, a script may build its model before Trainer starts torch.distributed.
        if world() or os.environ.get("WORLD_SIZE", "1") == "1":
            _ = self.state

    @cached_property
    def ranks(self) -> Ranks:
        """The ranks that share the state."""
        return Ranks(self._options.process_group)

    @cached_property
    @torch.inference_mode(False)
    def state(self) -> ShardedState:
        """This rank's part of the state."""
        place = self.ranks.rank, self.ranks.size, self.device
        sizes = self.budget, self._reserved
        return self.ranks.channel.together(
            lambda: ShardedState(self._groups, *place, *sizes, self._options.directory, self.stats)
        )

    @property
    def model(self) -> nn.Module:
        """The model. Its parameters refer to this object, so this object must not keep it alive."""
        model = self._model()
        assert model is not None, "the offloaded model no longer exists"
        return model

    @property
    def plan(self) -> Plan[StateChunk] | None:
        """The plan that the model follows now, if it has one."""
        return self.state.cache.plan

    @property
    def memory_bytes(self) -> int:
        """The most memory that the state takes on its device, where the store may be too."""
        total, on_cpu = self.state.cache.total_bytes, self.device.type == "cpu"
        has_store = on_cpu and self._options.directory is None and total > self.budget
        # A layer's gradient and its gathered weights lie outside the chunks.
        return min(self.budget, total * (1 + self.ranks.size)) + total * has_store

    def run(self, step: Step, compute: Callable[[list[Tensor]], Result]) -> Result:
        """Open the layers of a step's weights, and call ``compute`` with those weights."""
        layers = tuple(dict.fromkeys(self.state.layer_of[weight] for weight in step))
        if not self._are_open(layers):
            self.state.cache.require_room([layer.weights for layer in layers])
            wait_for_layers(layers)
        with self._lock:
            if not self._are_open(layers):
                self._notice_backward()
                with self.changing():
                    self._switch_to(layers)
            if self.ranks.size > 1:
                return compute([self._gathered[weight] for weight in step])
            self.state.cache.get(tuple(layer.weights for layer in layers))
            return compute([self._own_shard(w).view(w.stored.shape) for w in step])

    def take_gradient(self, weight: Weight, gradient: Tensor, is_shared: bool = False) -> None:
        """Add to a weight's gradient. Unless the tensor ``is_shared``, it may be changed later."""
        with self._lock:
            self._notice_backward()
            if self._is_dry_run:
                return
            gradient = gradient.detach().to_dense()
            if weight in self._arrived:
                self._arrived[weight] += gradient
            else:
                self._arrived[weight] = gradient.to(self.state.dtype, copy=is_shared)

    def has_gradient(self, weight: Weight) -> bool:
        """Report whether a parameter's ``grad`` would not be None in memory."""
        if "state" not in vars(self):  # The ranks may not be known yet.
            return False
        return weight in self._arrived or self.state.shards[weight].factor is not None

    def clear_gradient(self, weight: Weight, to_none: bool) -> None:
        """Remove a weight's gradient, or replace it with zeros."""
        if self.has_gradient(weight):
            with self._lock:
                shard = self.state.shards[weight]
                self._arrived.pop(weight, None)
                if to_none:
                    self.state.clear_gradient(shard)
                else:
                    shard.factor = 0.0

    def wait_for_ranks(self, point: str) -> None:
        """Move the arrived gradients into the state, and serve other ranks until they get here."""
        with self.changing():
            points = self._switch_to((), point)
        if point != END_OF_PASS:
            require_one_point(points)

    @contextmanager
    def interleaving(self) -> Iterator[None]:
        """Treat all forward and backward passes within a block as one pass."""
        with self._around_call():
            self._is_interleaving, self._open = True, ()
            try:
                yield
            finally:
                self._is_interleaving = False

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Drop the gradients of the passes within a block, and leave those out of the plan."""
        self._is_dry_run = True
        try:
            with self.state.cache.unplanned():
                yield
        finally:
            self._is_dry_run = False

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Run a block that changes the state. If the block fails, the state is never used again."""
        with interrupts.postponed(), self._lock, torch.inference_mode(False), torch.no_grad():
            if self._is_changing:
                raise RuntimeError(
                    "the training state is incomplete, because an earlier error interrupted a "
                    "change to it\nhint: offload the model again, and load the last checkpoint"
                )
            self._is_changing = True
            yield
            self._is_changing = False

    def saving_activations(self) -> AbstractContextManager[Any]:
        """Return a context in which autograd's saved tensors are offloaded, if that is wanted."""
        return self._activations.saving() if self._options.offload_activations else nullcontext()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TrainingSource":
        return self  # A copy of the model has ordinary weights, and only reports its calls here.

    @cached_property
    def _activations(self) -> Activations:
        return Activations(self.state, self.device, self.changing, lambda: self._open)

    @contextmanager
    def _around_call(self) -> Iterator[None]:
        if self._is_interleaving:
            yield
            return
        # A call without gradients has a trace of its own, since generation repeats only that call.
        has_gradients = torch.is_grad_enabled()
        if not (has_gradients and self._last_call_had_gradients):
            with self._lock:
                self.state.cache.end_trace()
        self._last_call_had_gradients = has_gradients
        with self.saving_activations():
            yield
        self.wait_for_ranks(END_OF_PASS)

    def _notice_backward(self) -> None:
        """If a backward pass is running, arrange to finish its gradients when it ends."""
        number = backward_number()
        if number not in (None, self._backward) and not self._is_interleaving:
            self._backward = number
            after_backward(lambda: self.wait_for_ranks(END_OF_PASS))

    def _are_open(self, layers: tuple[Layer, ...]) -> bool:
        return all(layer in self._open for layer in layers)

    def _switch_to(self, layers: tuple[Layer, ...], waits_at: str | None = None) -> list[Any]:
        """Close the open layers, store the gradients that have arrived, and open other layers."""
        self._open, self._gathered = (), {}
        gradients = tuple(weight.name for weight in self._arrived)
        own = Requests(gradients, tuple(layer.name for layer in layers), waits_at)
        points = self.ranks.request(own, self._serve)
        self._open = layers
        return points

    def _serve(self, requests: list[Requests]) -> None:
        """Do this rank's part of all ranks' requests."""
        state = self.state
        if names := {name for each in requests for name in each.gradients}:
            for layer in state.layers:
                if shards := [shard for shard in layer.shards if shard.weight.name in names]:
                    means = self.ranks.average_shards(
                        [self._pop_gradient(s.weight) for s in shards]
                    )
                    state.add_gradients(layer, dict(zip(shards, means, strict=True)))
                    del means  # The next layer's weights may need the memory.
        if names := {name for each in requests for name in each.layers}:
            wanted = requests[self.ranks.rank].layers
            for layer in state.layers:
                if layer.name in names:
                    self._load(layer, keeps=layer.name in wanted)

    def _pop_gradient(self, weight: Weight) -> Tensor:
        own = self._arrived.pop(weight, None)
        if own is None:
            own = torch.zeros(weight.stored.shape, dtype=self.state.dtype, device=self.device)
        return own.flatten()

    def _load(self, layer: Layer, keeps: bool) -> None:
        """Load this rank's shards of a layer, and exchange them with any other ranks."""
        self.state.bring_up_to_date(layer)
        work = layer.size * (1 if backward_number() is None else _BACKWARD_WORK)
        self.state.cache.use(Access((layer.weights,), work=work))
        if self.ranks.size > 1:
            weights = [shard.weight for shard in layer.shards]
            wholes = self.ranks.gather([self._own_shard(weight) for weight in weights])
            for weight, whole in zip(weights, wholes, strict=True) if keeps else ():
                shape = weight.stored.shape
                self._gathered[weight] = whole[: shape.numel()].view(shape)

    def _own_shard(self, weight: Weight) -> Tensor:
        """Return this rank's shard of a weight, in the dtype that the model computes with."""
        state = self.state
        shard, (memory,) = state.shards[weight], state.cache.get((state.layer_of[weight].weights,))
        start = shard.start * state.dtype.itemsize
        return tensor_at(memory, start, shard.size, state.dtype).to(weight.dtype)
