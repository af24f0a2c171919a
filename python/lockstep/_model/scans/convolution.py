"""Runs a short causal convolution over the samples or segments of a packed row.

The row is spread out so that a gap precedes each sample or segment. The gap ends with the tokens
that the segment's first tokens reach back to. The convolution then runs once.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep._model.attention.masks import PackedRow
from lockstep._model.bounds import AttentionWindow
from lockstep._model.scans.gather import Gather
from lockstep._model.scans.pieces import pieces_of, require_whole_row
from lockstep._model.segments import Segments, join_ranges
from lockstep._upstream.recurrent import Function


def causal_conv(
    function: Function,
    row: PackedRow,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    **options: Any,
) -> Tensor:
    """Stand in for ``causal_conv1d_fn``, whose input has the shape [1, channels, tokens]."""
    if options.get("initial_states") is not None or options.get("return_final_states"):
        raise NotImplementedError("the layer keeps the state of its convolution")
    dilation, activation = options.get("dilation", 1), options.get("activation")
    reach = (weight.shape[-1] - 1) * dilation
    if x.device.type != "cpu" or dilation != 1 or activation not in (None, "silu", "swish"):
        return _convolve(lambda spread: function(spread, weight, bias, **options), row, x, reach)

    def convolve(spread: Tensor) -> Tensor:
        weights = weight.T.flip(0).contiguous().float()
        output: Tensor = _ShiftedSum.apply(spread.squeeze(0).T.float(), weights)
        output = output if bias is None else output + bias
        return (F.silu(output) if activation else output).to(x.dtype).T.unsqueeze(0)

    return _convolve(convolve, row, x, reach)


def conv_module(
    function: Function,
    row: PackedRow,
    conv: nn.Conv1d,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """Stand in for a ``Conv1d`` that its own padding, or its caller's, makes causal."""

    def convolve(spread: Tensor) -> Tensor:
        output: Tensor = function(spread, weight, bias)
        return output

    reach = (conv.kernel_size[0] - 1) * conv.dilation[0]
    if not reach:
        return convolve(x)
    if conv.stride == (1,) and conv.padding_mode == "zeros" and x.dim() == 3:
        if conv.padding == (reach,):  # The caller drops the outputs after the last token.
            return F.pad(_convolve(convolve, row, x, reach), (0, reach))
        if conv.padding == (0,):
            return _convolve(lambda s: convolve(F.pad(s, (reach, 0))), row, x[..., reach:], reach)
    raise NotImplementedError(f"{conv} is not a causal convolution")


class _ShiftedSum(torch.autograd.Function):
    """A causal convolution of each channel by itself, for a CPU.

    The input has the shape [tokens, channels], and ``weights[n]`` applies to the token that lies
    ``n`` back. ``F.conv1d`` takes several times as long on a CPU, because it transposes the input
    and the gradients.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(x, weights)
        output = x * weights[0]
        for back in range(1, len(weights)):
            output[back:].addcmul_(x[:-back], weights[back])
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None]:
        (gradient,), (x, weights) = gradients, context.saved_tensors
        of_x = gradient * weights[0]
        for back in range(1, len(weights)):
            of_x[:-back].addcmul_(gradient[back:], weights[back])
        if not context.needs_input_grad[1]:
            return of_x, None
        shifted = [x, *(x[:-back] for back in range(1, len(weights)))]
        return of_x, torch.stack([(gradient[n:] * rows).sum(0) for n, rows in enumerate(shifted)])


def _convolve(function: Function, row: PackedRow, x: Tensor, reach: int) -> Tensor:
    """Apply a causal convolution in which each token reaches back over ``reach`` others."""
    require_whole_row(row, len(x), x.shape[-1])
    tokens, samples = x.squeeze(0).T, row.samples
    window = AttentionWindow(reach + 1, chunked=False)
    spread, collect = row.bounds.cached(
        ("convolution", reach, len(tokens), x.device),
        lambda: _plan(row, window, len(tokens), x.device),
    )
    if isinstance(samples, Segments) and samples.exchanges:
        tokens = samples.fetch(tokens[: len(tokens) - row.padding], window)
    # The channels stay next to each other in memory, as causal_conv1d's kernel wants them.
    output = function(spread(tokens).unsqueeze(0).transpose(1, 2))
    return collect(output.squeeze(0).T).unsqueeze(0).transpose(1, 2)


def _plan(
    row: PackedRow, window: AttentionWindow, tokens: int, device: torch.device
) -> tuple[Gather, Gather]:
    """Return the gathers that spread the row out, and that collect the outputs of its tokens."""
    if isinstance(row.samples, Segments):
        seen = row.samples.keys(window, device).spans
    else:
        seen = [[(piece.offset, piece.size)] for piece in pieces_of(row)]
    # A gap starts with zeros. Otherwise its unused outputs would mix two samples, and the backward
    # pass of a fused activation could carry a NaN from one to the other.
    gap = 2 * (window.size - 1)
    own = np.array([spans[-1][1] for spans in seen])
    with_earlier = np.array([sum(size for _, size in spans) for spans in seen])
    ends = np.cumsum(own + gap) - gap + (with_earlier - own)[0]
    sources = join_ranges(span for spans in seen for span in spans)
    targets = join_ranges(zip(ends - with_earlier, with_earlier, strict=True))
    outputs = join_ranges(zip(ends - own, own, strict=True))
    return (
        Gather.moving(sources, targets, ends[-1], device),
        Gather.moving(outputs, np.arange(len(outputs)), tokens, device),
    )
