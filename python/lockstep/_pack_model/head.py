"""Tells the backbone's hook what the model's head will read, which only the model's call shows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, quick to import

from lockstep._model.info import is_pretrained
from lockstep._model.targets import IGNORE_INDEX
from lockstep._pack_model.arguments import Arguments, has_cache
from lockstep._pack_model.batch import Flags
from lockstep._pack_model.fused_head import Labelled

_NOTE = "lockstep_head"  # the attribute of the call's tokens, which the model passes on as they are


@dataclass(frozen=True)
class _Note:
    labels: Any
    predicts_next: bool
    generates: bool
    trains: bool
    labelled: Labelled | None


def hook_head(model: nn.Module) -> None:
    if _before_model not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_model, with_kwargs=True)
        model.register_forward_hook(_after_model, with_kwargs=True, prepend=True)


def _before_model(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch.compile traces this, so that it costs a call with a cache no graph break."""
    return None if has_cache(kwargs) else _with_note(model, args, kwargs)


def _after_model(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    return _spread(kwargs, output) if "fused_lm_head" in kwargs and is_pretrained(model) else None


@_disable_dynamo
def _spread(kwargs: dict[str, Any], output: Any) -> Any:
    note = _note_of(kwargs.get("input_ids"))
    return note.labelled.spread(output) if note and note.labelled else None


@_disable_dynamo
def _with_note(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    shifted = kwargs.get("shift_labels")
    note = _Note(
        kwargs.get("labels") if shifted is None else shifted,
        predicts_next=shifted is None and model.can_generate(),
        generates=_is_from_generate(kwargs),
        trains=torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters()),
        labelled=Labelled.of(kwargs) if is_pretrained(model) else None,
    )
    if note.labels is None and not (note.generates or note.trains):
        return None
    if note.labelled:
        kwargs = note.labelled.arguments(kwargs)

    def noted(tokens: Any) -> Any:
        if type(tokens) is Tensor:
            setattr(tokens := tokens.view_as(tokens), _NOTE, note)
        return tokens

    names = kwargs.keys() & {"input_ids", "inputs_embeds"}
    return (*map(noted, args[:1]), *args[1:]), kwargs | {n: noted(kwargs[n]) for n in names}


def _is_from_generate(kwargs: dict[str, Any]) -> bool:
    """Without a cache, generate differs from other callers only in asking for the last logits."""
    kept = kwargs.get("logits_to_keep")
    return type(kept) is int and kept == 1 and kwargs.get("return_dict") is True


def _note_of(tokens: Any) -> _Note | None:
    return getattr(tokens, _NOTE, None)


def labelled_in(tokens: Any) -> Labelled | None:
    """Return the only tokens whose hidden states the head is to get, if it is not to get all."""
    note = _note_of(tokens)
    return note.labelled if note else None


def trains_head(call: Arguments) -> bool:
    """Report whether the model's outputs need a gradient, even if its backbone is frozen."""
    note = _note_of(call.tokens)
    return note is not None and note.trains


def generates(call: Arguments) -> bool:
    note = _note_of(call.tokens)
    return note is not None and note.generates


def read_by_head(call: Arguments, model_name: str, config: Any) -> Flags:
    """Return the tokens whose outputs the model's own head is known to read."""
    read = np.zeros(call.tokens.shape[:2], bool)
    note = _note_of(call.tokens)
    if model_name.endswith("ForQuestionAnswering"):  # which takes a softmax over all tokens
        read[:] = True
    elif model_name.endswith("ForSequenceClassification"):
        pad_token = getattr(config, "pad_token_id", None)
        if "input_ids" in call.given and pad_token is not None:
            is_token = (call.tokens != pad_token).cpu().numpy()
            read[np.arange(len(read)), (is_token * np.arange(read.shape[1])).argmax(axis=1)] = True
        else:
            read[:, -1] = True
    elif note and isinstance(note.labels, Tensor) and note.labels.shape == read.shape:
        labelled = (note.labels != IGNORE_INDEX).cpu().numpy()[:, int(note.predicts_next) :]
        read[:, : labelled.shape[1]] = labelled
    return read
