"""Tells the backbone's hook what the model's head will read, which only the model's call shows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, quick to import

from lockstep._model.targets import IGNORE_INDEX
from lockstep._packing.calls.arguments import Arguments, has_cache
from lockstep._packing.calls.backbone import Backbone
from lockstep._packing.calls.batch import Flags

_NOTE = "lockstep_head"  # the attribute of the call's tokens, which the model passes on as they are


@dataclass(frozen=True)
class _Note:
    labels: Any
    predicts_next: bool
    generates: bool


def note_head(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A hook before the whole model. torch.compile traces it, and so it leaves a cache alone."""
    return None if has_cache(kwargs) else _with_note(model, args, kwargs)


@_disable_dynamo
def _with_note(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    shifted = kwargs.get("shift_labels")
    note = _Note(
        kwargs.get("labels") if shifted is None else shifted,
        predicts_next=shifted is None and model.can_generate(),
        # Without a cache, generate differs from other callers only in these arguments.
        generates=all(type(kwargs.get(n)) is t for n, t in _GENERATE.items())
        and kwargs["logits_to_keep"] == 1,
    )
    if note.labels is None and not note.generates:
        return None

    def noted(tokens: Any) -> Any:
        if type(tokens) is Tensor:
            setattr(tokens := tokens.view_as(tokens), _NOTE, note)
        return tokens

    names = kwargs.keys() & {"input_ids", "inputs_embeds"}
    return (*map(noted, args[:1]), *args[1:]), kwargs | {n: noted(kwargs[n]) for n in names}


_GENERATE = {"logits_to_keep": int, "use_cache": bool, "return_dict": bool}


def generates(call: Arguments) -> bool:
    note: _Note | None = getattr(call.tokens, _NOTE, None)
    return note is not None and note.generates


def read_by_head(call: Arguments, backbone: Backbone) -> Flags:
    """Return the tokens whose outputs the model's own head is known to read."""
    read = np.zeros(call.tokens.shape[:2], bool)
    note: _Note | None = getattr(call.tokens, _NOTE, None)
    if backbone.pools:
        pad_token = getattr(backbone.config, "pad_token_id", None)
        if "input_ids" in call.given and pad_token is not None:
            is_token = (call.tokens != pad_token).cpu().numpy()
            read[np.arange(len(read)), (is_token * np.arange(read.shape[1])).argmax(axis=1)] = True
        else:
            read[:, -1] = True
    elif note and isinstance(note.labels, Tensor) and note.labels.shape == read.shape:
        labelled = (note.labels != IGNORE_INDEX).cpu().numpy()[:, int(note.predicts_next) :]
        read[:, : labelled.shape[1]] = labelled
    return read
