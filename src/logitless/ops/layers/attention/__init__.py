"""Causal attention over sequences of different lengths that lie end to end in one row, and may share prefixes.

A sequence's queries are the last tokens of its keys. So a sequence that shares a prefix has queries only for the rest,
and its keys are gathered from wherever they lie. Flash attention aligns its causal mask at the last key, and computes
just that. Where it cannot run, sequences of similar length are padded into a few batches for plain torch.

Nothing here reads from the device, but for one check of the flash kernel against plain torch at its first use.
"""

import torch
from torch import Tensor

from logitless.ops.backend import autocast_dtype
from logitless.ops.layers.attention import flash, plain
from logitless.ops.layers.attention.plain import AttentionOptions
from logitless.ops.layers.attention.sequences import Sequences

__all__ = ["AttentionOptions", "varlen_attention"]


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: Sequences,
    options: AttentionOptions,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend causally within each sequence, and return [tokens, heads, value size].

    `query` is [tokens, heads, size]. `key` and `value` may have fewer heads, each shared by consecutive query heads.
    `sinks` is [heads]: one more score in each softmax, which has no value.
    """
    device = query.device
    if (dtype := autocast_dtype(device)) is not None and query.dtype != torch.float64:
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    explicit = options.eager or options.softcap is not None or sinks is not None
    if not explicit and flash.suits(query, value, options):
        group = query.shape[1] // key.shape[1]
        failure = flash.failure(device, query.dtype, query.shape[-1], value.shape[-1], group)
        if failure is None:
            return flash.attend(query, key, value, sequences.on(device), options)
        sequences.flash_failure = failure
    return plain.attend(query, key, value, sequences.on(device), options, sinks, explicit)
