"""Makes a model's runs comparable, without changing its weights."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lockstep._model.info import ModelInfo
from lockstep._model.sandbox import gpus_of, own_autograd
from lockstep._upstream.sharding import is_sharded

Result = TypeVar("Result")

_LEAST_PRECISION = 2e-5  # float32 is finer, but long sums in another order are not
_TF32 = 2.0**-10
# The spread of the weights that are imitated for a layer whose own are zero. It is enough for a
# LoRA to show above bf16's rounding.
_IMITATED_WEIGHTS = 0.05
# The spread that a normalization's scales are given. While these are all equal, as in a new model,
# a normalization after RoPE seems to depend only on the distance between two positions.
_IMITATED_SCALES = 0.1
# The gradient is taken for a small table of offsets, which are added to the embeddings by a token's
# class and a feature's. So the backward pass goes through every layer, even if all are frozen.
_TOKEN_CLASSES, _OFFSET_FEATURES = 16, 16
# It is also taken for each trained weight of up to so many elements, of which a few are compared.
_SMALL_WEIGHT, _ELEMENTS = 2**17, 256

_threads = threading.local()


class Measured(NamedTuple):
    """A loss, and a sample of its gradient if that could be taken."""

    value: float
    gradient: Tensor | None


def is_checking() -> bool:
    """Report whether this thread is in the middle of a check."""
    return bool(getattr(_threads, "checks", 0))


class Conditions:
    """The hooks under which a check runs a model. They leave other threads' calls alone.

    Attributes:
        precision: The relative rounding of the coarsest numbers that the model computes with.
        salt: Seeds a change to the embeddings that is as small as that rounding, and the same
            for every token. With another salt the model is as good as the same, but its rounding
            errors differ. That shows how much of a difference may be chance.
        distortion: The relative size of a further change to the embeddings, under every salt.
        is_random: Whether the model drew random numbers, as dropout does.
        is_sharded: Whether other ranks must make the same calls of the model. There is then no
            backward pass, which FSDP and ZeRO-3 would take for the end of a training step.
    """

    def __init__(self, model: ModelInfo, device: torch.device) -> None:
        self.model, self.is_sharded = model, is_sharded(model.module)
        self.precision = _TF32 if device.type == "cuda" else _LEAST_PRECISION
        self.salt, self.distortion, self.is_random = 0, 0.0, False
        self._thread, self._has_run = threading.get_ident(), False
        self._embedding = model.embedding
        self._is_zero: dict[nn.Module, bool] = {}
        self._offsets: Tensor | None = None
        self._hooks = contextlib.ExitStack()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Use this inside ``sandbox.untouched``, which puts back the modes that ``run`` changes."""
        with self._hooks as stack:
            _threads.checks = getattr(_threads, "checks", 0) + 1
            stack.callback(lambda: setattr(_threads, "checks", _threads.checks - 1))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for module in self.model.module.modules():
                stack.enter_context(module.register_forward_hook(self._after_module))
                # Reentrant checkpointing can only add its gradients to those of the weights.
                if vars(module).get("gradient_checkpointing"):
                    stack.callback(setattr, module, "gradient_checkpointing", True)
                    vars(module)["gradient_checkpointing"] = False
            yield

    def run(self, function: Callable[[], Result]) -> Result:
        """Call a function that runs the model, with dropout and its like turned off."""
        if not self._has_run:
            with self._stopping_random_draws():
                result = function()
            self._has_run = True
            if not (self.is_random or self.is_sharded):
                return result
        return function()

    def twice(self, function: Callable[[], Result]) -> tuple[Result, Result]:
        """Return a function's results under this salt and the next."""
        return function(), self.salted(function)

    def salted(self, function: Callable[[], Result]) -> Result:
        self.salt += 1
        try:
            return function()
        finally:
            self.salt -= 1

    def measure(self, loss: Callable[[], Tensor | None]) -> Measured | None:
        """Compute a loss and differentiate it. No weight's ``grad`` changes."""
        trained = [p for p in self.model.module.parameters() if p.requires_grad]
        # An offloaded weight has a type of its own, and may ask for a gradient that it refuses.
        if self.is_sharded or {type(weight) for weight in trained} != {nn.Parameter}:
            value = loss()
            return None if value is None else Measured(float(value), None)
        torch.clear_autocast_cache()  # whose casts of the weights would carry no gradient
        with own_autograd():
            size = _TOKEN_CLASSES, _OFFSET_FEATURES
            offsets = self._offsets = torch.zeros(size, device="cpu", requires_grad=True)
            try:
                value = loss()
            finally:
                self._offsets = None
            if value is None:
                return None
            small = (p for p in trained if p.numel() <= _SMALL_WEIGHT and not p.is_inference())
            return Measured(float(value.detach()), _gradient(value, [offsets, *small]))

    def _after_module(self, module: nn.Module, args: Any, output: Any) -> Tensor | None:
        if threading.get_ident() != self._thread:
            return None
        if not (isinstance(output, Tensor) and output.is_floating_point() and output.ndim):
            return None
        if output.element_size() == 2:
            self.precision = max(self.precision, torch.finfo(output.dtype).eps)
        if isinstance(module, nn.Embedding) or module is self._embedding:
            return self._change_embeddings(module, args, output)
        if type(module).__name__.endswith("Norm") and type(output) is Tensor:
            return (output * (1 + _IMITATED_SCALES * _normal(output, -3))).to(output.dtype)
        if isinstance(module, nn.Linear) and type(output) is Tensor and args and output.numel():
            return self._imitate_training(module, args[0], output)
        return None

    def _change_embeddings(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        change = self.precision / 2 * _normal(output, self.salt)
        changed = output * (1 + change + self.distortion * _normal(output, -1))
        if self._offsets is not None and module is self._embedding and args:
            features = torch.arange(output.shape[-1]) % _OFFSET_FEATURES
            offsets = self._offsets[:, features].to(output.device)
            changed = changed + offsets[args[0] % _TOKEN_CLASSES]
        return changed.to(output.dtype)

    def _imitate_training(self, layer: nn.Module, inputs: Tensor, output: Tensor) -> Tensor | None:
        """Give an output to a layer whose weights are all zero, as those of a new LoRA are.

        Such a layer changes nothing yet, so a fault in it would show only once training had begun.
        """
        if layer not in self._is_zero:
            self._is_zero[layer] = not output.any()
        if not self._is_zero[layer] or inputs.shape[:-1] != output.shape[:-1]:
            return None
        features = torch.arange(output.shape[-1], device=inputs.device) % inputs.shape[-1]
        weights: Tensor = _IMITATED_WEIGHTS * inputs.shape[-1] ** 0.5 * _normal(output, -2)
        return output + (inputs[..., features] * weights).to(output.dtype)

    @contextlib.contextmanager
    def _stopping_random_draws(self) -> Iterator[None]:
        """Find the kinds of module that draw random numbers, and then take them out of training.

        Only their own flags change, so the modules inside them run as they do in training.
        """
        modules, gpus = list(self.model.module.modules()), gpus_of(self.model.module)
        running: list[nn.Module] = []
        drawing: set[type] = set()

        def random_state() -> Tensor:
            return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])

        state = random_state()

        def note(module: nn.Module, _: Any, *output: Any) -> None:
            nonlocal state
            if threading.get_ident() != self._thread:
                return
            before, state = state, random_state()
            if running and not torch.equal(before, state):
                drawing.add(type(running[-1]))
            if output:
                running.pop()
            else:
                running.append(module)

        with contextlib.ExitStack() as hooks:
            for module in filter(lambda module: module.training, modules):
                hooks.enter_context(module.register_forward_pre_hook(note))
                hooks.enter_context(module.register_forward_hook(note))
            yield
        for module in modules:
            if type(module) in drawing:  # With a hook, since a training step calls train() anew.
                self._hooks.enter_context(module.register_forward_pre_hook(_stop_training))
        self.is_random = bool(drawing)


def _stop_training(module: nn.Module, args: Any) -> None:
    module.training = False


def _normal(like: Tensor, seed: int) -> Tensor:
    """Return a random number for each feature of a tensor."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape[-1], generator=generator, device="cpu").to(like.device)


def _gradient(loss: Tensor, leaves: list[Tensor]) -> Tensor | None:
    if not loss.requires_grad:
        return None
    try:
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    except RuntimeError as error:
        if "use_reentrant" in str(error):  # a checkpoint wrapper that cannot be turned off
            return None
        raise
    some = (g.flatten()[:: max(g.numel() // _ELEMENTS, 1) | 1].float().cpu() for g in gradients)
    return torch.cat([*some])
