"""Attention in plain torch, on a few padded batches of sequences of similar length."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.ops.layers.attention.sequences import Block, Sequences
from logitless.ops.matmul import at_least_fp32


@dataclass(frozen=True)
class AttentionOptions:
    scale: float | None = None
    """Multiplies the scores. By default, one over the root of the head size."""
    window: int | None = None
    """How many keys a query sees, its own included."""
    softcap: float | None = None
    dropout: float = 0.0
    eager: bool = False
    """Whether to build the scores with plain matmuls, as a soft-cap and sinks do in any case."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: Sequences,
    options: AttentionOptions,
    sinks: Tensor | None = None,
    explicit: bool = True,
) -> Tensor:
    """Compute `varlen_attention`: with plain matmuls if `explicit`, or else with SDPA."""
    key, value = sequences.gather(key, value)
    blocks, order = sequences.blocks
    outputs = [_attend_block(query, key, value, block, options, sinks, explicit) for block in blocks]
    return torch.cat(outputs).index_select(0, order)


def _attend_block(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block: Block,
    options: AttentionOptions,
    sinks: Tensor | None,
    explicit: bool,
) -> Tensor:
    """Return [sequences * most queries, heads, value size]. Causality hides the padded keys from the real queries."""
    query = _as_batch(query, block.queries)
    key, value = (_as_batch(each, block.keys) for each in (key, value))
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (each[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for each in (key, value))
    window = options.window if options.window is not None and options.window < key.shape[2] else None
    if explicit:
        output = _explicit(query, key, value, _visible(block, window), options, sinks)
    else:
        visible = (
            None if block.prefixes is None and block.bounds is None and window is None else _visible(block, window)
        )
        output = F.scaled_dot_product_attention(
            query, key, value, visible, options.dropout, is_causal=visible is None, scale=options.scale
        )
    return output.transpose(1, 2).flatten(0, 1)


def _as_batch(tokens: Tensor, index: Tensor) -> Tensor:
    return tokens.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def _visible(block: Block, window: int | None) -> Tensor:
    """Return [sequences or 1, 1, queries, keys], True where a query sees a key. Padded queries see one too."""
    keys, own = (torch.arange(each.shape[1], device=each.device) for each in (block.keys, block.queries))
    first, own = block.bounds or (None, own)
    own = own[None] if block.prefixes is None else (own + block.prefixes[:, None]).clamp(max=len(keys) - 1)
    own = own[:, None, :, None]
    visible = keys <= own if window is None else (keys <= own) & (keys > own - window)
    return visible if first is None else visible & (keys >= first[:, None])


def _explicit(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: AttentionOptions, sinks: Tensor | None
) -> Tensor:
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if options.scale is None else options.scale)
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1, dtype=at_least_fp32(scores.dtype))[..., : key.shape[2]]
    return F.dropout(weights.to(value.dtype), options.dropout) @ value
