"""Sorts the arguments of a call of the backbone by what packing must do with each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lockstep._errors import InexactError
from lockstep._model.bounds import PACKING_KEYS
from lockstep._model.images.format import ImageFormat
from lockstep._upstream.torch.autograd import is_in_func_transform

CACHE_NAMES = "past_key_values", "cache", "cache_params"

# The arguments that a packed call replaces: those that describe the layout, and the tokens.
_LAYOUT = {"attention_mask", "position_ids", "cache_position", "use_cache", *PACKING_KEYS}
_TOKENS = {"input_ids", "inputs_embeds"}


def has_cache(arguments: Mapping[str, Any]) -> bool:
    """Report whether a call passes a cache. torch.compile can trace the list, not a generator."""
    return any([arguments.get(name) is not None for name in CACHE_NAMES])  # noqa: C419


class UnpackableError(Exception):
    """A call must run unpacked. The message completes the words "runs unpacked, since"."""


def cannot_be_packed(what: str, reason: str) -> InexactError:
    """Return the error for a model or a call that would run unpacked, but must not."""
    problem = f"{what} cannot be packed, since {reason}"
    return InexactError(problem, "leave out fallback=False to run it unpacked", ["fallback"])


class _Withheld:
    """Replaces a tensor that the backbone receives but should not read, such as ``shift_labels``.

    Such a tensor has the shape of the caller's batch, and would not line up with a packed row. If a
    layer does read the tensor, it fails on this object during the check, and is never packed.
    """

    def __repr__(self) -> str:
        return "a tensor that is not packed"


@dataclass(frozen=True)
class BackboneCall:
    """The arguments of one call of the backbone.

    Attributes:
        given: All arguments that are not None, by name.
        token_types: The names of the inputs that give each token a type.
        attachments: The names of the inputs that do not line up with the tokens, such as images.
        options: The arguments that are the same in any layout.
        embedding: The embedding layer, if the token ids must be embedded before they are packed.
        image_format: What the backbone expects of images, if it takes any.
    """

    given: Mapping[str, Any]
    token_types: tuple[str, ...]
    attachments: tuple[str, ...]
    options: Mapping[str, Any]
    embedding: nn.Module | None = None
    image_format: ImageFormat | None = None

    @classmethod
    def of(cls, parameters: Sequence[str], args: Any, kwargs: Mapping[str, Any]) -> "BackboneCall":
        """Read a call of a backbone whose forward method has these parameters."""
        everything = dict(zip(parameters, args, strict=False)) | dict(kwargs)
        given = {name: value for name, value in everything.items() if value is not None}
        shape = getattr(given.get("input_ids", given.get("inputs_embeds")), "shape", ())[:2]
        token_types, attachments, options = [], [], {}
        for name in sorted(given.keys() - _LAYOUT - _TOKENS):
            value = given[name]
            if isinstance(value, Mapping) and value and name in parameters:
                attachments.append(name)  # such as the features of images that were encoded before
            elif not (isinstance(value, list) or (isinstance(value, Tensor) and value.ndim)):
                options[name] = value
            elif name not in parameters or name == "labels":  # Only a head reads these.
                options[name] = _Withheld() if isinstance(value, Tensor) else value
            elif name.endswith("token_type_ids") and getattr(value, "shape", None) == shape:
                token_types.append(name)
            else:
                attachments.append(name)
        return cls(given, tuple(token_types), tuple(attachments), options)

    @property
    def tokens(self) -> Tensor:
        """The call's ``input_ids``, or else its ``inputs_embeds``."""
        tokens: Tensor = self.given.get("input_ids", self.given.get("inputs_embeds"))
        return tokens

    @property
    def packs_ids(self) -> bool:
        """Whether the packed row is made of token ids. Embeddings are never shared or exchanged."""
        return "input_ids" in self.given and self.embedding is None

    @property
    def is_readable(self) -> bool:
        """Whether the call has exactly one batch of tokens, whose values can be read."""
        if is_in_func_transform() or self.given.keys() >= _TOKENS:
            return False
        tokens, dimensions = self.tokens, 2 if "input_ids" in self.given else 3
        is_batch = isinstance(tokens, Tensor) and tokens.ndim == dimensions
        return is_batch and not tokens.is_meta and tokens.numel() > 0

    @property
    def kind(self) -> tuple[Any, ...]:
        """The arguments, other than the data, that may choose another path through the model."""
        flags = (name for name, v in self.options.items() if v is True or isinstance(v, _Withheld))
        kept = self.options.get("logits_to_keep")  # Given a number, Gemma 4 drops the other tokens.
        return (
            self.packs_ids,
            self.options.get("return_dict"),
            type(kept) is int and kept > 0,
            *flags,
        )
