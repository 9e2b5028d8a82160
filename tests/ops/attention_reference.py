"""Attention over a flat row, one sequence at a time and in fp64."""

import torch

from logitless.ops.layers.attention import varlen_attention
from logitless.ops.layers.attention.sequences import Sequences


def sequences(lengths, prefixes=None, device="cpu"):
    """Sequence `i` has `lengths[i]` queries, which follow the first `prefixes[i]` tokens of the row."""
    prefixes = prefixes or [0] * len(lengths)
    own = torch.arange(sum(lengths)).split(lengths)
    keys = [torch.cat([torch.arange(prefix), each]) for prefix, each in zip(prefixes, own, strict=True)]
    return Sequences(lengths, list(map(len, keys)), torch.cat(keys) if any(prefixes) else None, torch.device(device))


def reference(query, key, value, rows, options, sinks=None):
    keys = torch.arange(len(key), device=key.device) if rows.keys is None else rows.keys
    group, outputs = query.shape[1] // key.shape[1], []
    for q, index in zip(query.split(rows.query_lengths), keys.split(rows.key_lengths), strict=True):
        k, v = (each[index].repeat_interleave(group, 1) for each in (key, value))
        scores = torch.einsum("qhd,khd->hqk", q, k) * (options.scale or q.shape[-1] ** -0.5)
        if options.softcap:
            scores = options.softcap * (scores / options.softcap).tanh()
        visible = torch.ones(len(q), len(k), device=q.device).tril(len(k) - len(q))
        if options.window:
            visible = visible.triu(len(k) - len(q) - options.window + 1)
        weights = scores.exp() * visible
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        outputs.append(torch.einsum("hqk,khd->qhd", weights / total, v))
    return torch.cat(outputs)


def inputs(rows, heads=4, key_heads=2, size=8, value_size=None, sinks=False, dtype=torch.float32):
    """A query, a key and a value, and the sinks if asked for."""
    tokens, generator = sum(rows.query_lengths), torch.Generator().manual_seed(0)
    shapes = [(tokens, heads, size), (tokens, key_heads, size), (tokens, key_heads, value_size or size)]
    made = [torch.randn(shape, generator=generator) for shape in [*shapes, *[(heads,)] * sinks]]
    return [each.to(rows.query_edges.device, dtype).requires_grad_() for each in made]


def largest_error(rows, options, tensors):
    """Of the output and of each gradient, relative to its norm."""
    exact = [each.detach().double().requires_grad_() for each in tensors]
    got = varlen_attention(*tensors[:3], rows, options, *tensors[3:])
    want = reference(*exact[:3], rows, options, *exact[3:])
    upstream = torch.randn(got.shape, generator=torch.Generator().manual_seed(1)).to(got)
    gots = [got, *torch.autograd.grad(got, tensors, upstream)]
    wants = [want, *torch.autograd.grad(want, exact, upstream.double())]
    floor = 0.1 * want.norm()  # The only key of a sequence of one token gets no gradient.
    return max(((a - b).norm() / max(b.norm(), floor)).nan_to_num(1.0).item() for a, b in zip(gots, wants, strict=True))
