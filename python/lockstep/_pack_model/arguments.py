"""Sorts the arguments of a call of the backbone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.loss import PACKING_KEYS

CACHE_NAMES = "past_key_values", "cache", "cache_params"

_LAYOUT = {"attention_mask", "position_ids", "cache_position", "use_cache", *PACKING_KEYS}
_TOKENS = {"input_ids", "inputs_embeds"}


def has_cache(arguments: Mapping[str, Any]) -> bool:
    return any([arguments.get(name) is not None for name in CACHE_NAMES])  # noqa: C419 (for dynamo)


class UnpackableError(Exception):
    """A call must run as it is. The message says why, and follows the word "since"."""


class _Withheld:
    """Stands in for a tensor that passes through the backbone unnamed, such as ``shift_labels``.

    The tensor is in the caller's shape. A layer that reads it fails the check on this object, and
    so is never given a packed row.
    """

    def __repr__(self) -> str:
        return "a tensor that is not packed"


@dataclass(frozen=True)
class Arguments:
    """A call of the backbone.

    Attributes:
        given: All arguments that are not None, by name.
        token_types: The names of the other inputs that have an integer for each token.
        attachments: The names of the inputs that do not line up with the tokens, such as images.
        options: The arguments that are the same in any layout.
        embedding: If the ids must be embedded before they are packed, the module that does so.
    """

    given: Mapping[str, Any]
    token_types: tuple[str, ...]
    attachments: tuple[str, ...]
    options: Mapping[str, Any]
    embedding: nn.Module | None = None

    @classmethod
    def of(cls, parameters: Sequence[str], args: Any, kwargs: Mapping[str, Any]) -> "Arguments":
        """Read a call of a backbone whose ``forward`` has these parameters."""
        everything = dict(zip(parameters, args, strict=False)) | dict(kwargs)
        given = {name: value for name, value in everything.items() if value is not None}
        shape = getattr(given.get("input_ids", given.get("inputs_embeds")), "shape", ())[:2]
        token_types, attachments, options = [], [], {}
        for name in sorted(given.keys() - _LAYOUT - _TOKENS):
            value = given[name]
            if not (isinstance(value, list) or (isinstance(value, Tensor) and value.ndim)):
                options[name] = value
            elif name not in parameters or name == "labels":  # which only a head reads
                options[name] = _Withheld() if isinstance(value, Tensor) else value
            elif name.endswith("token_type_ids") and getattr(value, "shape", None) == shape:
                token_types.append(name)
            else:
                attachments.append(name)
        return cls(given, tuple(token_types), tuple(attachments), options)

    @property
    def tokens(self) -> Tensor:
        """The ids of the tokens, or else their embeddings."""
        tokens: Tensor = self.given.get("input_ids", self.given.get("inputs_embeds"))
        return tokens

    @property
    def packs_ids(self) -> bool:
        """Whether the packed row is made of ids. Embeddings are never shared or exchanged."""
        return "input_ids" in self.given and self.embedding is None

    @property
    def is_well_formed(self) -> bool:
        """Whether it has a batch of tokens that can be read."""
        axes = 2 if "input_ids" in self.given else 3
        tokens = self.tokens
        is_batch = isinstance(tokens, Tensor) and tokens.ndim == axes and not tokens.is_meta
        if torch._C._are_functorch_transforms_active():  # under which no tensor can be read
            return False
        return is_batch and tokens.numel() > 0 and not self.given.keys() >= _TOKENS

    @property
    def kind(self) -> tuple[Any, ...]:
        """What, apart from the data, may choose another path through the model."""
        flags = (name for name, v in self.options.items() if v is True or isinstance(v, _Withheld))
        return self.packs_ids, self.options.get("return_dict"), *flags
