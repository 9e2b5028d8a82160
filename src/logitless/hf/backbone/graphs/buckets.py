"""Rounding a token plan up to one of a few shapes, so that one graph serves batches of many lengths.

The slots that are left over are one more sequence, the filler, which nothing reads and whose gradient is zero. What
differs between the batches of a bucket is all in one table of integers: ids, positions and where the sequences lie.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from logitless.hf.backbone.attention import FlatAttention, Formula
from logitless.hf.backbone.batch import Batch
from logitless.hf.backbone.tokens import Integers, TokenPlan, plan_tokens
from logitless.ops.layers.attention.sequences import Block, Sequences

STEP = 128
"""Between the sizes of small buckets. Large ones are an eighth of a power of two apart."""
LEAST_SAVED = 1 / 4
"""Sharing a prompt multiplies the number of buckets, and tokens are cheap where the host is the bottleneck."""
LEAST_RECTANGLE = 4096
"""Tokens from which rows of one length get a bucket of their own, to keep torch's fastest attention."""
MOST_MASKED = 2048 * 4096
"""Queries times keys, where attention has no variable-length kernel and so takes a mask over the whole row."""


class TooLarge(Exception):
    """Graphs do not pay, or do not fit, from this size on. Not `Unsupported`, which the swapped layers would catch."""


class Bucket(NamedTuple):
    tokens: int
    sequences: int
    """The filler included. Those that a batch does not need are empty."""
    keys: int = 0
    """How many are gathered for shared prompts, or 0."""
    width: int = 0
    """The length of every sequence if the batch is a full rectangle, or 0."""

    @property
    def sizes(self) -> list[int]:
        """Those of the table's parts: ids, positions, first keys, last keys, query edges, key edges and keys."""
        return [self.tokens] * 4 + [self.sequences + 1] * 2 + [self.keys]


def plan_for(batch: Batch) -> TokenPlan:
    plan = batch.plan()
    if plan.keys is not None and len(plan.sources) > (1 - LEAST_SAVED) * batch.real.sum():
        return plan_tokens(None, batch.positions, batch.real, batch.starts)
    return plan


def round_up(tokens: int) -> int:
    step = max(STEP, 1 << max(0, (tokens - 1).bit_length() - 4))
    return -(-tokens // step) * step


def bucket_of(plan: TokenPlan, formulas: dict[nn.Module, Formula]) -> Bucket:
    count, lengths = len(plan.sources), plan.query_lengths
    sequences = max(8, 1 << len(lengths).bit_length())
    if plan.keys is not None:
        tokens = round_up(count + 1)  # The spare keys need a query, or the kernel would leave their gradient unwritten.
        return Bucket(tokens, sequences, -(-(len(plan.keys) + tokens - count) // tokens) * tokens)
    is_rectangle = round_up(count) == count >= LEAST_RECTANGLE and min(lengths) == max(lengths)
    if is_rectangle and set(formulas.values()) == {Formula("sdpa", None)}:
        return Bucket(count, len(lengths), width=lengths[0])
    return Bucket(round_up(count), sequences)


def table_of(bucket: Bucket, plan: TokenPlan, ids: Integers, positions: Integers) -> Tensor:
    """Return the batch's table on the host. `ids` and `positions` are [rows, width]."""
    count, used = len(plan.sources), len(plan.query_lengths)
    lengths = np.zeros((2, bucket.sequences), np.int64)
    lengths[:, :used] = plan.query_lengths, plan.key_lengths
    lengths[:, -1] += np.array([bucket.tokens, bucket.keys or bucket.tokens]) - lengths.sum(1)
    query_edges, key_edges = np.pad(lengths.cumsum(1), ((0, 0), (1, 0)))
    first = key_edges[:-1].repeat(lengths[0])
    last = np.arange(bucket.tokens) + (key_edges - query_edges)[1:].repeat(lengths[0])
    # The filler repeats a real token, so it is finite wherever that is, and zero times it stays zero.
    sources = np.concatenate([plan.sources, plan.sources[:1].repeat(bucket.tokens - count)])
    keys = [] if plan.keys is None else [plan.keys, np.full(bucket.keys - len(plan.keys), count)]
    parts = ids.ravel()[sources], positions.ravel()[sources], first, last, query_edges, key_edges, *keys
    return torch.from_numpy(np.concatenate(parts))


def read_table(bucket: Bucket, table: Tensor, formulas: dict[nn.Module, Formula]) -> tuple[Tensor, Tensor, Any]:
    """Return ids and positions, [1, tokens] each, and the value of `ATTEND`. Nothing depends on the table's values."""
    ids, positions, *places = table.split(bucket.sizes)
    attend = _RectangleAttention(bucket) if bucket.width else FlatAttention(_TableSequences(bucket, *places), formulas)
    return ids[None], positions[None], attend


class _TableSequences(Sequences):
    """Sequences whose lengths only the device knows."""

    def __init__(self, bucket: Bucket, *places: Tensor) -> None:
        first, last, query_edges, key_edges, keys = places
        self.query_edges, self.key_edges, self._bounds = query_edges.int(), key_edges.int(), (first, last)
        self.longest_query, self.longest_key = bucket.tokens, bucket.keys or bucket.tokens
        self.keys = keys if bucket.keys else None

    @property
    def blocks(self) -> tuple[list[Block], Tensor]:
        if self.longest_query * self.longest_key > MOST_MASKED:
            raise TooLarge("attention has no variable-length kernel for this model, dtype or card")
        device = self.query_edges.device
        queries, keys = (torch.arange(count, device=device) for count in (self.longest_query, self.longest_key))
        return [Block(queries[None], keys[None], None, self._bounds)], queries


class _RectangleAttention:
    def __init__(self, bucket: Bucket) -> None:
        self.shape = bucket.sequences, bucket.width

    def __call__(
        self, stock: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
    ) -> tuple[Tensor, None]:
        rows = (each.squeeze(0).unflatten(1, self.shape).transpose(0, 1) for each in (query, key, value))
        return stock(module, *rows, None, **{**keywords, "is_causal": True})[0].flatten(0, 1)[None], None
