"""Tells the backbone's hooks what the model's head will read.

Only the call of the whole model shows that, since the backbone does not receive the labels. A hook
on the model therefore attaches a ``_ModelCall`` to a view of the call's tokens, which the model
passes on to its backbone. The information thus travels with the call, and is kept nowhere else.
The same hook makes the head return lazy logits, so that a loss scores only the labelled tokens.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep._model.compiling import not_compiled
from lockstep._model.compiling.wrappers import compile_only_backbone
from lockstep._model.head.hooks import allow_lazy_calls, begin_lazy_call
from lockstep._model.targets import IGNORE_INDEX
from lockstep._pack_model.arguments import BackboneCall, has_cache
from lockstep._pack_model.batch import Flags
from lockstep._pack_model.fused_head import FUSED_HEAD, PredictingTokens
from lockstep._upstream.torch.modules import forward_pre_hooks
from lockstep._upstream.transformers_loading import is_transformers_model

_ATTRIBUTE = "lockstep_model_call"


@dataclass(frozen=True)
class _ModelCall:
    """What the call of the whole model asks for.

    Attributes:
        labels: The call's ``shift_labels``, or else its ``labels``.
        shifts_labels: Whether the head pairs each label with the token before it.
        generates: Whether ``generate`` made the call.
        asks_for_cache: Whether the caller passed ``use_cache=True``.
        trains: Whether any weight of the model will get a gradient.
        is_fused: Whether the call uses TRL's fused head, which returns no logits.
        fused_head_tokens: The only tokens that TRL's fused head is to score, if the call uses it.
    """

    labels: Any
    shifts_labels: bool
    generates: bool
    asks_for_cache: bool
    trains: bool
    is_fused: bool
    fused_head_tokens: PredictingTokens | None


def install_head_hooks(model: nn.Module, added: ExitStack) -> None:
    """Put the hooks on a model with a head unless it has them, and note them in ``added``."""
    if _before_model not in forward_pre_hooks(model):
        added.push(model.register_forward_pre_hook(_before_model, with_kwargs=True))
        added.push(model.register_forward_hook(_after_model, with_kwargs=True, prepend=True))
        added.push(allow_lazy_calls(model))


def install_loss_hooks(model: nn.Module, added: ExitStack) -> None:
    """Make only the head of a model lazy, for a model whose calls cannot be packed."""
    if _before_unpacked_model not in forward_pre_hooks(model):
        added.push(model.register_forward_pre_hook(_before_unpacked_model, with_kwargs=True))
        added.push(allow_lazy_calls(model))


def fused_head_tokens(tokens: Any) -> PredictingTokens | None:
    """Return the only tokens whose hidden states the head is to get, or None if it gets all."""
    model_call = _model_call(tokens)
    return model_call.fused_head_tokens if model_call else None


def trains_head(call: BackboneCall) -> bool:
    """Report whether the model's outputs need a gradient, even if its backbone is frozen."""
    model_call = _model_call(call.tokens)
    return model_call is not None and model_call.trains


def generates(call: BackboneCall) -> bool:
    """Report whether ``generate`` made the call."""
    model_call = _model_call(call.tokens)
    return model_call is not None and model_call.generates


def asks_for_cache(call: BackboneCall) -> bool:
    """Report whether the caller passed ``use_cache``. Some heads pass their config's default."""
    model_call = _model_call(call.tokens)
    return "use_cache" in call.given and (model_call is None or model_call.asks_for_cache)


def reads_only_at_labels(call: BackboneCall) -> bool:
    """Report whether the caller can see no outputs but those that ``read_by_head`` lists."""
    model_call = _model_call(call.tokens)
    if model_call is None or not (model_call.is_fused and isinstance(model_call.labels, Tensor)):
        return False
    return model_call.labels.shape == call.tokens.shape[:2]


def read_by_head(call: BackboneCall, model_name: str, config: Any) -> Flags:
    """Return the tokens whose outputs the model's own head is known to read."""
    is_read = np.zeros(call.tokens.shape[:2], bool)
    rows, width = is_read.shape
    model_call = _model_call(call.tokens)
    labels = model_call.labels if model_call else None
    if model_name.endswith("ForQuestionAnswering"):  # This head takes a softmax over all tokens.
        is_read[:] = True
    elif model_name.endswith("ForSequenceClassification"):
        # This head reads the last token that is not the pad token, whatever the mask says.
        pad_token = getattr(config, "pad_token_id", None)
        if "input_ids" in call.given and pad_token is not None:
            is_token = (call.tokens != pad_token).cpu().numpy()
            is_read[np.arange(rows), (is_token * np.arange(width)).argmax(axis=1)] = True
        else:
            is_read[:, -1] = True
    elif model_call and isinstance(labels, Tensor) and labels.shape == is_read.shape:
        predicts = (labels != IGNORE_INDEX).cpu().numpy()[:, int(model_call.shifts_labels) :]
        is_read[:, : predicts.shape[1]] = predicts
    return is_read


# torch.compile traces these three hooks, so they add no graph break to a call that has a cache.


def _before_model(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if has_cache(kwargs):
        return None
    compile_only_backbone(model)
    return _attach_model_call(model, args, kwargs)


def _after_model(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    return (
        _restore_shape(kwargs, output)
        if FUSED_HEAD in kwargs and is_transformers_model(model)
        else None
    )


def _before_unpacked_model(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    # A compiled model keeps its whole graph, since nothing else of Lockstep's would break it.
    if torch.compiler.is_compiling() or has_cache(kwargs) or _is_from_generate(kwargs):
        return
    if torch.is_grad_enabled() or kwargs.get("labels") is not None:
        begin_lazy_call(model)


@not_compiled
def _attach_model_call(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    shifted = kwargs.get("shift_labels")
    model_call = _ModelCall(
        labels=kwargs.get("labels") if shifted is None else shifted,
        shifts_labels=shifted is None and model.can_generate(),
        generates=_is_from_generate(kwargs),
        asks_for_cache=bool(kwargs.get("use_cache")),
        trains=torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters()),
        is_fused=bool(kwargs.get(FUSED_HEAD)),
        fused_head_tokens=PredictingTokens.of(kwargs) if is_transformers_model(model) else None,
    )
    if model_call.labels is None and not (model_call.generates or model_call.trains):
        return None
    if not (model_call.generates or model_call.is_fused):
        begin_lazy_call(model)
    if model_call.fused_head_tokens:
        kwargs = model_call.fused_head_tokens.pick_labels(kwargs)

    def attached(tokens: Any) -> Any:
        if type(tokens) is Tensor:
            tokens = tokens.view_as(tokens)  # The caller's own tensor stays as it is.
            setattr(tokens, _ATTRIBUTE, model_call)
        return tokens

    names = kwargs.keys() & {"input_ids", "inputs_embeds"}
    return (*map(attached, args[:1]), *args[1:]), kwargs | {n: attached(kwargs[n]) for n in names}


@not_compiled
def _restore_shape(kwargs: dict[str, Any], output: Any) -> Any:
    tokens = fused_head_tokens(kwargs.get("input_ids"))
    return tokens.restore_shape(output) if tokens else None


def _is_from_generate(kwargs: dict[str, Any]) -> bool:
    """Recognize a call from ``generate`` that has no cache. It asks for only the last logits."""
    kept = kwargs.get("logits_to_keep")
    return type(kept) is int and kept == 1 and kwargs.get("return_dict") is True


def _model_call(tokens: Any) -> _ModelCall | None:
    return getattr(tokens, _ATTRIBUTE, None)
