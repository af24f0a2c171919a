"""Finds out, by running a backbone on a made-up row, what its last layer can skip.

The check runs in the middle of the user's own call, so it has that call's training mode, autocast
and wrappers. Nothing in it depends on the call's tokens, so the ranks of a sharded model all make
the same passes.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep import _distributed
from lockstep._errors import in_one_line
from lockstep._model.attention.chosen import ChosenTokens, LastLayer
from lockstep._model.attention.layer import mask_for
from lockstep._model.attention.masks import PackedRow
from lockstep._model.bounds import SampleBounds
from lockstep._model.check.compare import OutputPair, random_tokens, same_gradient, wrong_outputs
from lockstep._model.check.conditions import Conditions, is_checking
from lockstep._model.info import ModelInfo
from lockstep._model.mixers.hooks import forward_packed
from lockstep._model.sandbox import one_check_at_a_time, preserving_state
from lockstep._model.segments import Indices, join_ranges
from lockstep._model.skipping.layer import forget_choice, install_hooks, token_dimension
from lockstep._upstream.sharding import is_sharded
from lockstep._upstream.torch.modules import all_modules
from lockstep._upstream.transformers import attention_implementation, eager_sources

# The made-up row has samples of these lengths. Their sum is a prime, which no other dimension of a
# tensor is likely to equal. So is the number of the chosen tokens, which each lie between two
# tokens that are skipped.
_LENGTHS = [14, 5, 18]
_TOKENS = sum(_LENGTHS)
_CHOSEN = np.arange(3, _TOKENS, 2)
# The skipped outputs get this large value, so that any influence on the chosen tokens shows.
_FILLING = 64
# The options with which a backbone returns more than its last hidden states.
_OTHER_OUTPUTS = "output_hidden_states", "output_router_logits", "output_attentions"

log = logging.getLogger("lockstep")


@dataclass
class _Findings:
    """What the checks of one backbone have found. A copy of the backbone has a copy of this.

    Attributes:
        modules: The backbone's modules. If they change, everything is checked again.
        layers: What can be skipped in each of the circumstances that have been checked.
    """

    modules: list[nn.Module]
    layers: dict[tuple[Any, ...], LastLayer | None] = field(default_factory=dict)


def returns_only_last_states(backbone: nn.Module, options: Mapping[str, Any]) -> bool:
    """Report whether a call with these options returns nothing but the last hidden states."""
    for name in _OTHER_OUTPUTS:
        given = options.get(name)
        if _is_on_by_default(backbone, name) if given is None else given is not False:
            return False
    return True


def _is_on_by_default(backbone: Any, option: str) -> bool:
    configs = backbone.config, backbone.config.get_text_config()
    return any(getattr(config, option, False) for config in configs)


def needs_other_ranks(backbone: nn.Module) -> bool:
    """Report whether this rank must take part in the check even if it has nothing to skip."""
    return _distributed.world() is not None and is_sharded(backbone)


def checked_last_layer(
    backbone: Any, kwargs: Mapping[str, Any], device: torch.device
) -> LastLayer | None:
    """Return what a call can skip, or None. The first call in any circumstances runs the check.

    Args:
        kwargs: The arguments of the call of the backbone that is about to begin.
    """
    findings, sharded = _findings(backbone), needs_other_ranks(backbone)
    circumstances = (
        backbone.training,
        sharded,
        torch.is_grad_enabled() and not sharded,
        attention_implementation(backbone.config.get_text_config()),
        device.type,
        torch.is_autocast_enabled(device.type),
    )
    with one_check_at_a_time:
        if circumstances not in findings.layers:
            findings.layers[circumstances] = _check(backbone, kwargs, device)
        return findings.layers[circumstances]


def _findings(backbone: nn.Module) -> _Findings:
    modules = all_modules(backbone)[1:]
    findings: _Findings | None = vars(backbone).get("_lockstep_skipping")
    if findings is None or findings.modules != modules:
        findings = vars(backbone)["_lockstep_skipping"] = _Findings(modules)
    return findings


def _check(backbone: Any, kwargs: Mapping[str, Any], device: torch.device) -> LastLayer | None:
    try:
        check = _Check(backbone, kwargs, device)
        with preserving_state(backbone), check.conditions.applied():
            return check.last_layer()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.info("lockstep: the last layer is computed in full (%s)", in_one_line(error))
        return None
    finally:
        forget_choice()


@dataclass(eq=False)
class _ModuleCall:
    """One call of a module, as the check has observed it.

    Attributes:
        is_by_token: Whether all its tensors, in and out, have a value for each token of the row.
        inner: The calls that it made. None stands for a call of the attention function.
    """

    module: nn.Module
    is_by_token: bool = False
    inner: "list[_ModuleCall | None]" = field(default_factory=list)

    def walk(self) -> "Iterator[_ModuleCall]":
        """Yield this call and all calls inside it, in the order in which they began."""
        yield self
        for call in filter(None, self.inner):
            yield from call.walk()


class _Check:
    """Runs a backbone on the made-up row, with and without skipping."""

    def __init__(self, backbone: Any, kwargs: Mapping[str, Any], device: torch.device) -> None:
        self.conditions = Conditions(ModelInfo(backbone), device)
        self._backbone, self._device = backbone, device
        self._differentiates, self._eager_sources = torch.is_grad_enabled(), eager_sources(backbone)
        given = (name for name, value in kwargs.items() if value is not None)
        self._token_types = [name for name in given if name.endswith("token_type_ids")]
        self._ids = random_tokens(self.conditions, (1, _TOKENS))
        self._stack: list[_ModuleCall] = []

    def last_layer(self) -> LastLayer:
        """Return the parts that can be skipped, or raise an error that says why none can."""
        whole = self._observe(None)
        layer = _after_last_attention(whole)
        install_hooks(layer)
        # If each expert is a module, one token reaches fewer experts than the whole row. The others
        # would get no gradient, which an optimizer and DDP treat differently from a zero gradient.
        few = self._observe(ChosenTokens(layer, _CHOSEN[:1].repeat(2), _TOKENS))
        if [call.module for call in few.walk()] != [call.module for call in whole.walk()]:
            raise NotImplementedError("the tokens decide which modules run")
        chosen = ChosenTokens(layer, _CHOSEN, _TOKENS, _FILLING)

        def outputs() -> list[OutputPair]:
            return [(self._states(chosen).cpu(), self._states(None).cpu())]

        if any(wrong_outputs(self.conditions, outputs)):
            raise NotImplementedError("skipping changes the outputs")
        if self._differentiates and not self._has_same_gradient(chosen):
            raise NotImplementedError("skipping changes the gradient")
        return layer

    def _has_same_gradient(self, chosen: ChosenTokens) -> bool:
        def loss(chosen: ChosenTokens | None) -> Tensor:
            states = self._states(chosen).flatten()
            return (states * torch.arange(len(states), device=states.device).cos()).sum()

        measure_whole = partial(self.conditions.measure, partial(loss, None))
        want, got = measure_whole(), self.conditions.measure(partial(loss, chosen))
        assert want
        assert got
        return same_gradient(self.conditions, got, want, measure_whole)

    def _states(self, chosen: ChosenTokens | None) -> Tensor:
        """Return the last hidden states of the tokens that the check compares."""
        states, *others = self.conditions.run(partial(self._forward, chosen))
        if any(not isinstance(other, Tensor) or other.is_floating_point() for other in others):
            raise NotImplementedError("the backbone returns more than its last hidden states")
        compared: Tensor = states[0, self._on_device(_CHOSEN).to(states.device)].float()
        return compared

    def _forward(self, chosen: ChosenTokens | None) -> tuple[Any, ...]:
        """Call forward directly, because the backbone's own hooks are running already."""
        ids = self._on_device(self._ids)
        implementation = attention_implementation(self.conditions.model.config)
        bounds = SampleBounds.from_lengths(_LENGTHS)
        row = PackedRow(bounds, implementation, on_use=self._note_attention, chosen=chosen)
        self._stack = [_ModuleCall(self._backbone)]
        output = forward_packed(
            self._backbone,
            input_ids=ids,
            position_ids=self._on_device(join_ranges((0, length) for length in _LENGTHS))[None],
            attention_mask=mask_for(row, ids, self._eager_sources),
            use_cache=False,
            **dict.fromkeys(self._token_types, torch.zeros_like(ids)),
            **{name: False for name in _OTHER_OUTPUTS if _is_on_by_default(self._backbone, name)},
        )
        return tuple(output.values() if isinstance(output, Mapping) else output)

    def _on_device(self, array: Indices) -> Tensor:
        return torch.tensor(array, device=self._device)

    def _observe(self, chosen: ChosenTokens | None) -> _ModuleCall:
        """Run the backbone, and return the tree of the calls of its modules."""

        def enter(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            if is_checking():  # Another thread may be calling the model too.
                has_tensors_by_name = any(isinstance(value, Tensor) for value in kwargs.values())
                call = _ModuleCall(module, _is_by_token(args) and not has_tensors_by_name)
                self._stack[-1].inner.append(call)
                self._stack.append(call)

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            if is_checking():
                self._stack.pop().is_by_token &= _is_by_token(output)

        with contextlib.ExitStack() as hooks:
            for module in all_modules(self._backbone)[1:]:
                before = module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
                hooks.enter_context(before)
                hooks.enter_context(module.register_forward_hook(leave))
            self._states(chosen)
        return self._stack[0]

    def _note_attention(self) -> None:
        self._stack[-1].inner.append(None)


def _is_by_token(values: Any) -> bool:
    """Report whether some arguments or outputs hold tensors, all with a value for each token."""
    given = [v for v in (values if type(values) is tuple else [values]) if v is not None]
    return bool(given) and all(token_dimension(value, _TOKENS) is not None for value in given)


def _after_last_attention(backbone: _ModuleCall) -> LastLayer:
    """Return the outermost modules that take tokens after the last attention, within its layer."""
    *_, attention = (call for call in backbone.walk() if None in call.inner)
    layer = next(call for call in backbone.walk() if attention in call.inner)

    def by_token(calls: "list[_ModuleCall | None]") -> Iterator[nn.Module]:
        for call in filter(None, calls):
            yield from [call.module] if call.is_by_token else by_token(call.inner)

    later = attention.inner[attention.inner.index(None) :]
    later += layer.inner[layer.inner.index(attention) + 1 :]
    return LastLayer(attention.module, (*by_token(later),))
