"""The token plan: which positions of a batch to compute, so that each real token is computed once.

Under causal attention a token's hidden state depends only on its sequence up to that token. So padding need not be
computed, and sequences that open with the same tokens at the same positions have the same hidden states there.

Sorted as strings, sequences are a depth-first walk of their trie: each shares with the one before it the longest prefix
that it shares with any earlier one. It computes only the rest, and that finds shared prefixes at every depth.

    batch       a b c d      computed   a b c d e f
                a b e .      slots      0 1 2 3 / 0 1 4 6 / 0 1 4 5      (6 stands for padding)
                a b e f      queries    0 1 2 3 / 4 / 5
                             keys       0 1 2 3 / 0 1 4 / 0 1 4 5

Everything here is numpy on the host. Time is linear in the tokens, but for the sort of the sequences.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

# Sharing makes every layer gather its keys and values, which a few tokens, such as a common BOS, do not pay for.
LEAST_SHARED = 1 / 32


@dataclass(frozen=True)
class TokenPlan:
    """A batch as one flat row of sequences. A slot is an index into that row."""

    sources: Integers
    """[computed]: each slot's index in the flattened batch."""
    slots: Integers
    """[rows, width]: each position's slot. Padding has the number of slots."""
    query_lengths: list[int]
    """How many consecutive slots each sequence owns. None is 0."""
    key_lengths: list[int]
    """Each sequence's whole length, with the prefix that it shares."""
    keys: Integers | None
    """[sum(key_lengths)]: the slots of each whole sequence in turn. None if that is every slot once, in order."""


def plan_tokens(ids: Integers | None, positions: Integers, real: Flags, starts: Flags | None = None) -> TokenPlan:
    """Plan a batch of [rows, width] arrays, in which `real` is False for padding.

    Each row is one sequence, or several if `starts` marks where further ones begin. Without `ids` nothing is shared.
    """
    places = np.flatnonzero(real)
    spans = _spans(real, starts)
    shared = [0] * len(spans)
    if ids is not None and len(spans) > 1:
        tokens = ((ids << 32) | (positions & 0xFFFFFFFF)).ravel()[places]
        ordered = sorted(spans, key=lambda span: tokens[span].tobytes())
        common = [0, *(_common_length(tokens[one], tokens[other]) for one, other in itertools.pairwise(ordered))]
        if sum(common) < LEAST_SHARED * len(places):
            # A whole copy of a sequence has no queries, and so needs no keys gathered.
            common = [count * (count == span.stop - span.start) for count, span in zip(common, ordered, strict=True)]
        if any(common):
            spans, shared = ordered, common
    return _lay_out(places, spans, shared, _fillers(positions, real), real.shape)


def _spans(real: Flags, starts: Flags | None) -> list[slice]:
    """Return each sequence's range among the real tokens."""
    ends = real.sum(1).cumsum()
    edges = ends if starts is None else np.concatenate([ends, np.flatnonzero(starts[real])])
    return list(itertools.starmap(slice, itertools.pairwise(sorted({0, *edges.tolist()}))))


def _common_length(one: Integers, other: Integers) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


def _fillers(positions: Integers, real: Flags) -> list[int]:
    """Return the padded position, if any, that must be computed although nothing reads it.

    Dynamic and long RoPE choose their frequencies by the batch's highest position, padding included. And a batch
    without a real token must still pass through every layer, for the sake of the other ranks.
    """
    highest = int(positions.argmax())
    return [] if (real & (positions == positions.flat[highest])).any() else [highest]


def _lay_out(
    places: Integers, spans: list[slice], shared: list[int], fillers: list[int], shape: tuple[int, ...]
) -> TokenPlan:
    """Give slots to the sequences in turn. Each takes its first `shared` slots from the one before it."""
    computed = len(places) - sum(shared) + len(fillers)
    slots = np.full(shape, computed, np.int64)
    sources, keys, count = [], [], 0
    whole = places[:0]
    for span, common in zip(spans, shared, strict=True):
        own = places[span][common:]
        whole = np.concatenate([whole[:common], np.arange(count, count + len(own))])
        slots.reshape(-1)[places[span]] = whole
        count += len(own)
        if len(own):
            sources.append(own)
            keys.append(whole)
    if fillers:
        sources.append(np.array(fillers))
        keys.append(np.array([count]))
    query_lengths, key_lengths = list(map(len, sources)), list(map(len, keys))
    gathered = None if key_lengths == query_lengths else np.concatenate(keys)
    return TokenPlan(np.concatenate(sources), slots, query_lengths, key_lengths, gathered)
