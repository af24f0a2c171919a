"""A call's arguments as one packed row, and its outputs in the caller's shape again."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep._model.attention.layer import mask_for
from lockstep._model.attention.masks import PackedRow
from lockstep._model.segments import Places, ranges
from lockstep._pack_model.arguments import Arguments
from lockstep._pack_model.balancing import Share
from lockstep._pack_model.batch import CallersBatch, Flags
from lockstep._pack_model.head import trains_head
from lockstep._pack_model.padding import on_reading, refuse_reading


@dataclass(frozen=True)
class Numbered:
    """A batch with a position for each token.

    Attributes:
        lines: The token and the position at each index. If embeddings are packed, the index
            stands in for the token.
        padding: The indices of the padding that is computed, since the loss may read it.
        farthest: A position that must occur in the row, if any.
    """

    batch: CallersBatch
    lines: Places
    padding: Places
    farthest: int | None

    @classmethod
    def of(
        cls,
        batch: CallersBatch,
        from_zero: bool,
        left_padding: bool = False,
        keeps_farthest: bool = False,
    ) -> "Numbered":
        """Number a batch's tokens.

        Args:
            left_padding: Whether to compute the padding that predicts a row's first token.
            keeps_farthest: Whether the highest position must stay what it was, since LongRoPE and
                dynamic RoPE choose all tokens' frequencies by it.
        """
        tokens = np.arange(batch.real.size) if batch.tokens is None else batch.tokens.ravel()
        positions = batch.positions(from_zero)
        is_lost = keeps_farthest and positions[batch.real].max() < batch.farthest_position
        return cls(
            batch,
            np.stack([tokens, positions.ravel()], axis=1),
            batch.last_left_padding[: None if left_padding else 0],
            batch.farthest_position if is_lost else None,
        )

    @property
    def skipped(self) -> Flags:
        """The padding that is not computed, in the batch's shape."""
        skipped = ~self.batch.real
        skipped.flat[self.padding] = False
        return skipped

    @property
    def samples(self) -> list[Places]:
        spans = zip(self.batch.starts.tolist(), self.batch.lengths.tolist(), strict=True)
        return [self.lines[start : start + length] for start, length in spans]


class PackedCall:
    """Computes a share of the samples, followed by a few tokens that stand for padding."""

    def __init__(self, call: Arguments, numbered: Numbered, share: Share) -> None:
        self._call, self._batch, self._exchange = call, numbered.batch, share.exchange
        batch, device = numbered.batch, call.tokens.device
        self._samples, places = share.tree.layout()
        row = share.tree.row()

        padding, kinds = np.unique(numbered.lines[numbered.padding], axis=0, return_inverse=True)
        if numbered.farthest is not None:
            any_token = numbered.lines[batch.starts[0], 0]
            padding = np.concatenate([padding, [[any_token, numbered.farthest]]])
        self._row = torch.from_numpy(np.concatenate([row, padding]).T.astype(np.int64, order="C"))
        self._row, self._unattending = self._row.to(device), len(padding)

        # For each of the caller's tokens, where its outputs are. Other padding repeats a token.
        arriving = zip(batch.starts[share.arriving], batch.lengths[share.arriving], strict=True)
        indices, sources = ranges(arriving), np.zeros(batch.real.size, np.int64)
        sources[indices] = np.arange(len(indices)) if share.exchange else places
        sources[numbered.padding] = (len(indices) if share.exchange else len(row)) + kinds.ravel()
        self._sources = torch.from_numpy(sources.reshape(batch.real.shape)).to(device)
        self._sent = torch.from_numpy(places[share.sent]).to(device) if share.exchange else None

        skipped = numbered.skipped
        self._skipped = torch.from_numpy(skipped).to(device) if skipped.any() else None

    def arguments(
        self, implementation: str, eager_sources: Iterable[str], unpack: Any = None
    ) -> dict[str, Any]:
        """Return the backbone's arguments. ``unpack`` travels with them, for the hook after it."""
        call, (tokens, positions) = self._call, self._row[:, None]
        inputs = {name: torch.zeros_like(tokens) for name in call.token_types}
        if call.packs_ids:
            inputs["input_ids"] = tokens
        else:
            embeddings = call.embedding(call.tokens) if call.embedding else call.tokens
            inputs["inputs_embeds"] = nn.functional.embedding(tokens, embeddings.flatten(0, 1))
        row = PackedRow(self._samples, implementation, self._unattending, unpack)
        mask = mask_for(row, tokens, eager_sources)
        layout = {"attention_mask": mask, "position_ids": positions, "use_cache": False}
        return {**call.options, **inputs, **layout}

    def unpack(self, output: Any) -> Any:
        """Give each tensor in the backbone's output the shape that the caller expects."""
        return self._unpack(output, {})

    def _unpack(self, value: Any, done: dict[int, Tensor]) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in done:  # The last hidden state is often there twice.
                done[id(value)] = self._unpack_tensor(value)
            return done[id(value)]
        if isinstance(value, Mapping):
            return type(value)(**{name: self._unpack(item, done) for name, item in value.items()})
        if isinstance(value, tuple | list):
            return type(value)(self._unpack(item, done) for item in value)
        if value is not None:
            raise NotImplementedError(f"it returns a {type(value).__name__}")
        return None

    def _unpack_tensor(self, tensor: Tensor) -> Tensor:
        tokens = self._row.shape[1]
        is_flat = tensor.shape[:2] != (1, tokens)  # as a router's logits are
        if not tensor.is_floating_point() or tensor.ndim < 2 or (is_flat and len(tensor) != tokens):
            raise NotImplementedError("it has an output that does not line up with the tokens")
        states, sources = tensor.reshape(tokens, -1), self._sources.to(tensor.device)
        if self._exchange and self._sent is not None:
            arrived = self._exchange(states.index_select(0, self._sent.to(states.device)))
            states = torch.cat([arrived, states[tokens - self._unattending :]])
        # Unlike indexing, this has a backward pass that is quick and gives the same sums each time.
        states = nn.functional.embedding(sources.flatten() if is_flat else sources, states)
        if self._skipped is not None:
            if trains_head(self._call):  # Only the gradient can show whether padding is read.
                states.requires_grad_()
            on_reading(states, self._skipped, refuse_reading)
        features = tensor.shape[1 if is_flat else 2 :]
        return states if len(features) == 1 else states.view(*states.shape[:-1], *features)
