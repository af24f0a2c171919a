"""Imitates CUDA's variable-length flash attention on a CPU. make test-gpu runs the real kernel."""

import contextlib
from itertools import pairwise
from unittest import mock

import torch

from lockstep._model.attention import kernels, variable_length


def _scores(query, key, layout, scale):
    """Yield the rows of each sequence's queries and keys, and its scores by head."""
    bounds = (pairwise(offsets.tolist()) for offsets in layout[:2])
    assert (layout.query_offsets[-1], layout.key_offsets[-1]) == (len(query), len(key))
    for rows, columns in ((slice(*a), slice(*b)) for a, b in zip(*bounds, strict=True)):
        scores = torch.einsum("qhd,khd->hqk", query[rows], key[columns]) * scale
        _, queries, keys = scores.shape
        assert 0 < queries <= layout.most_queries
        assert keys <= layout.most_keys
        behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        left, right = (torch.inf if side < 0 else side for side in layout.window)
        yield rows, columns, scores.masked_fill((behind > left) | (-behind > right), -torch.inf)


def _for_each_head(query, *states):
    return (s.repeat_interleave(query.shape[1] // s.shape[1], 1).float() for s in (query, *states))


def flash_forward(query, key, value, *, layout, scale):
    dtype, (query, key, value) = query.dtype, _for_each_head(query, key, value)
    assert query.shape[2] == value.shape[2]
    assert query.shape[2] % 8 == 0
    outputs, log_sums = [], []
    for _, columns, scores in _scores(query, key, layout, scale):
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[columns]))
        log_sums.append(scores.logsumexp(-1).nan_to_num(neginf=torch.inf))
    return torch.cat(outputs).to(dtype), torch.cat(log_sums, 1)


def flash_backward(gradient, query, key, value, output, log_sums, *, layout, scale):
    key_heads, dtype = key.shape[1], key.dtype
    query, key, value, gradient, output = _for_each_head(query, key, value, gradient, output)
    of_query, of_key, of_value = map(torch.zeros_like, (query, key, value))
    for rows, columns, scores in _scores(query, key, layout, scale):
        weights = (scores - log_sums[:, rows, None]).exp()
        of_weights = torch.einsum("qhd,khd->hqk", gradient[rows], value[columns])
        of_scores = weights * (of_weights - (gradient * output)[rows].sum(-1).T[..., None]) * scale
        of_query[rows] = torch.einsum("hqk,khd->qhd", of_scores, key[columns])
        of_key[columns] = torch.einsum("hqk,qhd->khd", of_scores, query[rows])
        of_value[columns] = torch.einsum("hqk,qhd->khd", weights, gradient[rows])
    shared = (each.unflatten(1, (key_heads, -1)).sum(2) for each in (of_key, of_value))
    return tuple(each.to(dtype) for each in (of_query, *shared))


@contextlib.contextmanager
def imitated_flash():
    """Make the CPU take a GPU's path, and yield the mock of the kernel's forward pass."""
    with (
        mock.patch.object(kernels, "has_flash_attention", return_value=True),
        mock.patch.object(variable_length, "cuda_flash_backward", flash_backward),
        mock.patch.object(variable_length, "cuda_flash_forward", wraps=flash_forward) as forward,
    ):
        yield forward
