"""Makes several runs of a model comparable, without changing its weights."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lockstep._model.info import ModelInfo
from lockstep._model.sandbox import gpus_of, separate_autograd
from lockstep._upstream.sharding import is_sharded, offloading_ranks
from lockstep._upstream.torch.autograd import is_from_reentrant_checkpoint
from lockstep._upstream.transformers import without_checkpointing

Result = TypeVar("Result")

# The relative rounding error that is assumed for float32. One operation is more precise than this,
# but a long sum that is taken in another order is not. A GPU may multiply matrices in TF32.
_FLOAT32_PRECISION, _TF32_PRECISION = 2e-5, 2.0**-10
# The standard deviation of the weights that are imitated for a layer whose real weights are zero.
# It is large enough for a LoRA's effect to exceed the rounding of bf16.
_IMITATED_WEIGHTS = 0.05
# The standard deviation by which the scales of normalization layers are varied. A new model's
# scales are all equal, and a normalization after RoPE then seems to ignore absolute positions.
_IMITATED_SCALES = 0.1
# The seeds of the random changes that are the same under every noise_seed, which is never negative.
_DISTORTION_SEED, _WEIGHTS_SEED, _SCALES_SEED = -1, -2, -3
# A check differentiates the loss by a table of zeros of this shape, which is added to the
# embeddings. The backward pass then goes through every layer, even if all weights are frozen.
_TABLE_ROWS, _TABLE_COLUMNS = 16, 16
# It also differentiates by each trained weight of up to the first number of elements, and compares
# about the second number of elements of each gradient.
_SMALL_WEIGHT, _COMPARED_ELEMENTS = 2**17, 256

# The checks that the current context is in. The same model may meanwhile be called in others.
_running: ContextVar[tuple["Conditions", ...]] = ContextVar("lockstep_checks", default=())


class MeasuredLoss(NamedTuple):
    """The value of a loss, and some elements of its gradient if a backward pass was possible."""

    value: float
    gradient: Tensor | None


def is_checking() -> bool:
    """Report whether the caller runs as part of a check."""
    return bool(_running.get())


class Conditions:
    """The hooks under which a check runs a model. They change no outputs of calls outside it.

    Attributes:
        precision: The relative rounding error of the coarsest dtype that the model computes in.
        noise_seed: The seed of a random change to the embeddings, which is as small as that
            rounding error and the same for every token. With another seed the model is practically
            the same, but its rounding errors differ. Comparing two seeds therefore shows how large
            a difference rounding alone can cause.
        distortion: The relative size of a further change to the embeddings, which is the same for
            every seed.
        is_random: Whether the model drew random numbers in its first run, as dropout does.
        is_sharded: Whether other ranks must make the same calls of the model. The check then has
            no backward pass, which FSDP and ZeRO-3 would take for the end of a training step.
    """

    def __init__(self, model: ModelInfo, device: torch.device) -> None:
        self.model, self.is_sharded = model, is_sharded(model.module)
        self.precision = _TF32_PRECISION if device.type == "cuda" else _FLOAT32_PRECISION
        self.noise_seed, self.distortion, self.is_random = 0, 0.0, False
        self._has_run = False
        self._embedding = model.embedding
        self._has_zero_weights: dict[nn.Module, bool] = {}
        self._table: Tensor | None = None
        self._cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the hooks on the model for the length of a block, which runs without gradients.

        Use this inside ``preserving_state``, which restores the training flags that ``run`` clears.
        The hooks are removed afterwards, because a hook on every module would slow training down.
        """
        with self._cleanup as stack:
            stack.callback(_running.set, outer := _running.get())
            _running.set((*outer, self))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # Reentrant checkpointing cannot return gradients. It can only add them to the weights'.
            # But the activations of a model that is trained offloaded may not fit without it.
            if not any(map(offloading_ranks, self.model.module.parameters())):
                stack.enter_context(without_checkpointing(self.model.module))
            for module in self.model.module.modules():
                stack.enter_context(module.register_forward_hook(self._after_module))
            yield

    def run(self, function: Callable[[], Result]) -> Result:
        """Call a function that runs the model, with dropout and other random layers turned off.

        The first run finds those layers, and is repeated if there are any. A sharded model always
        repeats it, so that all ranks make the same number of calls.
        """
        if not self._has_run:
            with self._finding_random_layers():
                result = function()
            self._has_run = True
            if not (self.is_random or self.is_sharded):
                return result
        return function()

    def begin_attempt(self, attempt: int) -> None:
        """Choose noise that no earlier attempt has used, even through ``with_other_noise``."""
        self.noise_seed = 2 * attempt

    def with_other_noise(self, function: Callable[[], Result]) -> Result:
        """Call a function under the next seed, so that the model's rounding errors differ."""
        self.noise_seed += 1
        try:
            return function()
        finally:
            self.noise_seed -= 1

    def measure(self, loss: Callable[[], Tensor | None]) -> MeasuredLoss | None:
        """Compute a loss, and differentiate it if that is possible. No ``grad`` is changed."""
        trained = [p for p in self.model.module.parameters() if p.requires_grad]
        # An offloaded weight gets no gradient here, since many small weights may not fit together.
        in_memory = [weight for weight in trained if not offloading_ranks(weight)]
        # A parameter of another type may say that it requires a gradient, and yet refuse one.
        if self.is_sharded or not trained or any(type(p) is not nn.Parameter for p in in_memory):
            value = loss()
            return None if value is None else MeasuredLoss(float(value), None)
        # Autocast may have cached casts of the weights that were made without gradients.
        torch.clear_autocast_cache()
        with separate_autograd():
            self._table = torch.zeros(_TABLE_ROWS, _TABLE_COLUMNS, device="cpu", requires_grad=True)
            try:
                if (value := loss()) is None:
                    return None
                small = [p for p in in_memory if p.numel() <= _SMALL_WEIGHT]
                small = [p for p in small if not p.is_inference()]
                return MeasuredLoss(float(value.detach()), _gradient(value, [self._table, *small]))
            finally:
                self._table = None

    def _after_module(self, module: nn.Module, args: Any, output: Any) -> Tensor | None:
        if self not in _running.get():
            return None
        if not (isinstance(output, Tensor) and output.is_floating_point() and output.ndim):
            return None
        if output.element_size() == 2:
            self.precision = max(self.precision, torch.finfo(output.dtype).eps)
        if isinstance(module, nn.Embedding) or module is self._embedding:
            return self._change_embeddings(module, args, output)
        if type(module).__name__.endswith("Norm") and type(output) is Tensor:
            scales = 1 + _IMITATED_SCALES * _random_by_feature(output, _SCALES_SEED)
            return (output * scales).to(output.dtype)
        if isinstance(module, nn.Linear) and type(output) is Tensor and args and output.numel():
            return self._imitate_nonzero_weights(module, args[0], output)
        return None

    def _change_embeddings(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        noise = self.precision / 2 * _random_by_feature(output, self.noise_seed)
        distortion = self.distortion * _random_by_feature(output, _DISTORTION_SEED)
        changed = output * (1 + noise + distortion)
        if self._table is not None and module is self._embedding and args:
            columns = torch.arange(output.shape[-1]) % _TABLE_COLUMNS
            changed = changed + self._table[:, columns].to(output.device)[args[0] % _TABLE_ROWS]
        return changed.to(output.dtype)

    def _imitate_nonzero_weights(
        self, layer: nn.Module, inputs: Tensor, output: Tensor
    ) -> Tensor | None:
        """Give an output to a layer whose weights are all zero, as those of a new LoRA are.

        Such a layer has no effect yet, so a fault in it would show only once training had begun.
        """
        if layer not in self._has_zero_weights:
            self._has_zero_weights[layer] = not output.any()
        if not self._has_zero_weights[layer] or inputs.shape[:-1] != output.shape[:-1]:
            return None
        features = torch.arange(output.shape[-1], device=inputs.device) % inputs.shape[-1]
        scale = _IMITATED_WEIGHTS * inputs.shape[-1] ** 0.5
        weights: Tensor = scale * _random_by_feature(output, _WEIGHTS_SEED)
        return output + (inputs[..., features] * weights).to(output.dtype)

    @contextlib.contextmanager
    def _finding_random_layers(self) -> Iterator[None]:
        """Find the classes of module that draw random numbers in a block, and then stop them.

        Only those modules leave training mode. The modules inside them still run as in training.
        """
        modules, gpus = list(self.model.module.modules()), gpus_of(self.model.module)
        entered: list[nn.Module] = []
        random_classes: set[type] = set()

        def random_state() -> Tensor:
            return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])

        state = random_state()

        def on_entry_or_exit(module: nn.Module, _: Any, *output: Any) -> None:
            """Blame any draw since the last call on the innermost module that was running."""
            nonlocal state
            if self not in _running.get():
                return
            before, state = state, random_state()
            if entered and not torch.equal(before, state):
                random_classes.add(type(entered[-1]))
            if output:
                entered.pop()
            else:
                entered.append(module)

        with contextlib.ExitStack() as hooks:
            for module in filter(lambda module: module.training, modules):
                hooks.enter_context(module.register_forward_pre_hook(on_entry_or_exit))
                hooks.enter_context(module.register_forward_hook(on_entry_or_exit))
            yield
        # A hook clears the flag before every call, because a trainer's step calls train() again.
        for module in modules:
            if type(module) in random_classes:
                self._cleanup.enter_context(module.register_forward_pre_hook(_stop_training))
        self.is_random = bool(random_classes)


def _stop_training(module: nn.Module, args: Any) -> None:
    module.training = False


def _random_by_feature(like: Tensor, seed: int) -> Tensor:
    """Return a normally distributed number for each entry of a tensor's last dimension."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape[-1], generator=generator, device="cpu").to(like.device)


def _gradient(loss: Tensor, leaves: list[Tensor]) -> Tensor | None:
    """Return evenly spaced elements of the loss's gradient for each leaf, in one vector."""
    if not loss.requires_grad:
        return None
    try:
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    except RuntimeError as error:
        if is_from_reentrant_checkpoint(error):  # A checkpoint wrapper cannot be turned off.
            return None
        raise
    # The stride is odd, so that it does not keep to a few columns of a matrix.
    some = (g.flatten()[:: (g.numel() // _COMPARED_ELEMENTS) | 1] for g in gradients)
    return torch.cat([elements.float().cpu() for elements in some])
