"""Random calls of one layer's attention on a tree of samples, and their expected results."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from transformers.models.gemma2.modeling_gemma2 import Gemma2Attention
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention

from calls import attend_in_layer
from lockstep._memory.attention import AttentionMemory
from lockstep._model.attention import kernels
from lockstep._model.bounds import AttentionWindow
from lockstep._pack_model.balancing import Share
from lockstep._pack_model.tree import PrefixTree

CAP = 2.0


def copy_keys(monkeypatch):
    """Make a CPU copy the keys of shared prefixes and plan for that, as a GPU does in float32."""
    read = AttentionMemory.of
    monkeypatch.setattr(kernels, "_fits_blocks", lambda _: False)
    monkeypatch.setattr(AttentionMemory, "of", lambda model, _: read(model, torch.device("cuda")))


def completions(prompts, prompt, count, completion):
    """Return the tokens of samples in groups, each of which has a prompt in common."""
    return [
        [*[group] * prompt, *[prompts + number] * completion]
        for group in range(prompts)
        for number in range(count)
    ]


@dataclass
class Case:
    """One call. ``feature`` is "sinks", "cap" or None, and ``sizes`` are of a key and a value."""

    samples: list[list[int]]
    feature: str | None = None
    window: AttentionWindow | None = None
    heads: tuple[int, int] = (4, 2)
    sizes: tuple[int, int] = (8, 8)
    has_ranges: bool = False
    shares: bool = True
    dtype: torch.dtype = torch.float32
    device: torch.device | str = "cpu"

    def __post_init__(self):
        tokens = [np.array(sample)[:, None] for sample in self.samples]
        packed = Share.own(PrefixTree.of(tokens, shares=self.shares)).computed
        self.layout, indices = packed.layout()
        indices = np.arange(packed.size) if indices is None else indices
        self.paths = torch.as_tensor(indices, device=self.device).split(packed.lengths.tolist())
        self.tokens, self.scale = packed.size, self.sizes[0] ** -0.5
        self.ranges = self._ranges() if self.has_ranges else ()

        heads, key_heads = self.heads
        shapes = (heads, self.sizes[0]), (key_heads, self.sizes[0]), (key_heads, self.sizes[1])
        self.inputs = [self._random(1, self.tokens, *shape).transpose(1, 2) for shape in shapes]
        kind = GptOssAttention if self.feature == "sinks" else Gemma2Attention
        self.layer = kind.__new__(kind)  # Its eager function needs only the following attributes.
        torch.nn.Module.__init__(self.layer)
        self.layer.num_key_value_groups, self.layer.is_causal = heads // key_heads, True
        self.options = {"softcap": CAP} if self.feature == "cap" else {}
        if self.feature == "sinks":
            self.layer.sinks = self.options["s_aux"] = self._random(heads)
            self.inputs.append(self.layer.sinks)

    def _random(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype).requires_grad_()

    def _ranges(self):
        """Return ranges within which no sample ends or branches off."""
        edges = {0, self.tokens}
        for path in (path.cpu().numpy() for path in self.paths):
            jumps = np.flatnonzero(np.diff(path) != 1)
            edges |= {path[0], path[-1] + 1, *(path[jumps] + 1), *path[jumps + 1]}
        edges |= set(getattr(self.layout, "bounds", self.layout).offsets.tolist())
        edges |= set(torch.randint(self.tokens, (4,)).tolist())
        return tuple(pair for pair in pairwise(sorted(map(int, edges))) if torch.rand(()) < 0.6)

    def attend(self, **options):
        options |= {"scaling": self.scale, "bidirectional": self.ranges, **self.options}
        way = self.layout, self.window, "eager" if self.feature else "sdpa"
        return attend_in_layer(self.layer, *self.inputs[:3], *way, **options)

    def expected(self, *inputs):
        """Return the output for some states, with each sample computed alone under a dense mask."""
        range_of = torch.arange(self.tokens, device=self.device)
        for start, stop in self.ranges:
            range_of[start:stop] = start
        output = inputs[0].new_zeros(1, self.tokens, self.heads[0], self.sizes[1])
        for path in self.paths:
            at = torch.arange(len(path), device=self.device)
            visible = (at[:, None] >= at) | (range_of[path, None] == range_of[path])
            if window := self.window:
                chunk, behind = at // window.size, at[:, None] - at
                visible &= chunk[:, None] == chunk if window.chunked else behind < window.size
            query, key, value = (
                states[0][:, path].repeat_interleave(self.heads[0] // states.shape[1], 0)
                for states in inputs[:3]
            )
            scores = query @ key.mT * self.scale
            scores = (scores / CAP).tanh() * CAP if self.feature == "cap" else scores
            sinks = [each[:, None, None].expand(-1, len(path), 1) for each in inputs[3:]]
            weights = torch.cat([scores.masked_fill(~visible, -torch.inf), *sinks], -1).softmax(-1)
            output[0, path] = (weights[..., : len(path)] @ value).transpose(0, 1)
        return output

    def error(self):
        """Return the largest relative error of the output and of the inputs' gradients."""
        exact = [each.detach().double().requires_grad_() for each in self.inputs]
        got, want = self.attend(), self.expected(*exact)
        weights = torch.randn_like(got)
        got = got, *torch.autograd.grad(got, self.inputs, weights)
        want = want, *torch.autograd.grad(want, exact, weights.double())
        errors = [(a - b).norm() / b.norm().clamp(min=1) for a, b in zip(got, want, strict=True)]
        return torch.stack(errors).max().item()
