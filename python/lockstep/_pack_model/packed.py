"""Turns a call's arguments into one packed row, and gives its outputs the caller's shape again."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep._model.attention.layer import mask_for
from lockstep._model.attention.masks import PackedRow
from lockstep._model.segments import Indices, Segments, join_ranges
from lockstep._pack_model.arguments import BackboneCall
from lockstep._pack_model.balancing import Share
from lockstep._pack_model.batch import Flags
from lockstep._pack_model.head import trains_head
from lockstep._pack_model.images import without_image_outputs
from lockstep._pack_model.padding import on_gradient_at_padding, refuse_gradient_at_padding
from lockstep._pack_model.positions import PositionedBatch


class PackedCall:
    """One call of the backbone on a packed row.

    The row holds the samples that this rank computes, followed by a few tokens of padding that
    attend to nothing.

    Args:
        is_read: The only tokens of the caller's batch whose outputs are read, if that is known.

    Attributes:
        has_callers_positions: Whether the caller chose the positions, and not Lockstep.
        read_indices: The indices of those tokens in the packed row, or None if they are not known.
    """

    def __init__(
        self,
        call: BackboneCall,
        positioned: PositionedBatch,
        share: Share,
        is_read: Flags | None = None,
    ) -> None:
        self._call, self._exchange = call, share.exchange
        self.has_callers_positions = "position_ids" in call.given
        batch, device = positioned.batch, call.tokens.device
        self._samples, row_indices = share.computed.layout()
        if isinstance(self._samples, Segments):  # The caller's own batch has as many tokens.
            self._samples.affordable_tokens = batch.is_real.size
        samples, (padding, padding_indices) = share.computed.row(), _distinct_padding(positioned)
        row = np.concatenate([samples, padding]).T.astype(np.int64, order="C")
        self._tokens_and_positions, self._padding = torch.from_numpy(row).to(device), len(padding)
        self._images, self._marked = batch.images, row[0]

        # Each token of the caller's batch gets the index of its outputs. That is an index in the
        # packed row, or after an exchange an index in the outputs that arrive, which the padding
        # follows. Padding that is not computed keeps the index 0.
        arriving = zip(batch.starts[share.arriving], batch.lengths[share.arriving], strict=True)
        real, sources = join_ranges(arriving), np.zeros(batch.is_real.size, np.int64)
        sources[real] = np.arange(len(real)) if share.exchange else row_indices
        first_padding = len(real) if share.exchange else len(samples)
        sources[positioned.computed_padding] = first_padding + padding_indices
        self._sources = torch.from_numpy(sources.reshape(batch.is_real.shape)).to(device)
        # After an exchange, only the rank that owns a sample knows which of its tokens are read.
        self.read_indices = None if is_read is None or share.exchange else sources[is_read.ravel()]
        self._sent = (
            torch.from_numpy(row_indices[share.sent]).to(device) if share.exchange else None
        )

        is_skipped = positioned.is_skipped
        may_read_padding = is_read is None and is_skipped.any()
        self._is_skipped = torch.from_numpy(is_skipped).to(device) if may_read_padding else None

    def arguments(
        self,
        implementation: str,
        eager_sources: Iterable[str],
        unpack: Callable[[Any], Any] | None = None,
    ) -> dict[str, Any]:
        """Return the backbone's keyword arguments.

        Args:
            unpack: The function that the hook after the backbone applies to the output. It travels
                in the attention mask.
        """
        call, tokens, axes = self._call, *self._tokens_and_positions.tensor_split([1])
        positions = axes if len(axes) == 1 else axes[:, None]
        inputs = {name: torch.zeros_like(tokens) for name in call.token_types}
        row = PackedRow(self._samples, implementation, self._padding, unpack)
        if self._images:
            inputs = self._images.inputs(self._marked[None], tokens.device)
            row = self._images.format.with_images(row, self._images.table.restore(self._marked)[0])
        elif call.packs_ids:
            inputs["input_ids"] = tokens
        else:
            embeddings = call.embedding(call.tokens) if call.embedding else call.tokens
            inputs["inputs_embeds"] = nn.functional.embedding(tokens, embeddings.flatten(0, 1))
        mask = mask_for(row, tokens, eager_sources)
        layout = {"attention_mask": mask, "position_ids": positions, "use_cache": False}
        return {**call.options, **inputs, **layout}

    def unpack(self, output: Any) -> Any:
        """Give each tensor in the backbone's output the shape that the caller expects."""
        return self._unpack(output, {})

    def _unpack(self, value: Any, done: dict[int, Tensor]) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in done:  # An output often holds the last hidden state twice.
                done[id(value)] = self._unpack_tensor(value)
            return done[id(value)]
        if isinstance(value, Mapping):
            items = without_image_outputs(value).items()
            return type(value)(**{name: self._unpack(item, done) for name, item in items})
        if isinstance(value, tuple | list):
            return type(value)(self._unpack(item, done) for item in value)
        if value is not None:
            raise NotImplementedError(f"it returns a {type(value).__name__}")
        return None

    def _unpack_tensor(self, tensor: Tensor) -> Tensor:
        tokens = self._tokens_and_positions.shape[1]
        is_flat = tensor.shape[:2] != (1, tokens)  # A router's logits have no batch dimension.
        if not tensor.is_floating_point() or tensor.ndim < 2 or (is_flat and len(tensor) != tokens):
            raise NotImplementedError("it has an output that does not line up with the tokens")
        states, sources = tensor.reshape(tokens, -1), self._sources.to(tensor.device)
        if self._exchange and self._sent is not None:
            arrived = self._exchange(states.index_select(0, self._sent.to(states.device)))
            states = torch.cat([arrived, states[tokens - self._padding :]])
        # Unlike indexing, an embedding has a backward pass that is quick and deterministic.
        states = nn.functional.embedding(sources.flatten() if is_flat else sources, states)
        if self._is_skipped is not None:
            # Only a gradient shows whether the loss reads padding, so even the output of a frozen
            # backbone must get one.
            if trains_head(self._call):
                states.requires_grad_()
            on_gradient_at_padding(states, self._is_skipped, refuse_gradient_at_padding)
        features = tensor.shape[1 if is_flat else 2 :]
        return states if len(features) == 1 else states.view(*states.shape[:-1], *features)


def _distinct_padding(positioned: PositionedBatch) -> tuple[Indices, Indices]:
    """Return the padding at the end of the packed row, as pairs of a token id and a position.

    Equal pairs are computed once. The second result says which pair belongs to each entry of
    ``computed_padding``.
    """
    pairs = positioned.pairs[positioned.computed_padding]
    padding, indices = np.unique(pairs, axis=0, return_inverse=True)
    if positioned.highest_position is not None:
        highest = np.full_like(positioned.pairs[:1], positioned.highest_position)
        highest[0, 0] = max(positioned.pairs[positioned.batch.starts[0], 0], 0)  # not an image
        padding = np.concatenate([padding, highest])
    return padding, indices.ravel()
