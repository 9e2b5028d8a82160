"""Bound the tokens that the decoder computes in an unpadded batch, for any order of the rows.

A batch computes its real tokens less those that it shares. It is sure to share each pair's prompt, and any opening that
all samples have. But a batch in which sharing would save too small a part computes every real token.
"""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from logitless.finetune.data.samples import shared_length
from logitless.finetune.data.store import read_blocks
from logitless.hf.backbone import tokens, unpad
from logitless.hf.backbone.graphs import buckets, replay

_MULTIPLIERS = (0, *(4**power for power in range(8)))


@dataclasses.dataclass(frozen=True)
class RowSizes:
    """The sizes of a split's rows, each of which is a sample or a pair."""

    real: np.ndarray
    """[rows]: each row's tokens."""
    prompts: np.ndarray
    """[rows]: how many of them a pair's second sample shares with its first."""
    opening: int
    """How many tokens all samples open with."""
    longest: int
    """The tokens of the longest sample."""
    has_copies: bool
    """Whether two samples are the same."""


class BatchTokens(NamedTuple):
    computed: int
    real: int
    """With a shared token counted for each of its samples, as attention's keys are."""


def read_sizes(file: Path, has_pairs: bool) -> RowSizes:
    """Read a file of unpacked rows, one block at a time."""
    lengths, digests, prompts, opening = [np.zeros(0, int)], [np.zeros(0, int)], list[int](), None
    for block in read_blocks(file):
        ids, sizes = block["input_ids"].flatten().to_numpy(), pc.list_flatten(block["lengths"]).to_numpy()
        edges = np.concatenate([[0], sizes.cumsum()])
        samples = [ids[start:end] for start, end in itertools.pairwise(edges.tolist())]
        opening = (samples[0] if opening is None else opening)[: sizes.min()]
        is_common = (ids[edges[:-1, None] + np.arange(len(opening))] == opening).all(0)
        opening = opening[: np.logical_and.accumulate(is_common).sum()]
        lengths.append(sizes)
        digests.append(np.array([hash(each.tobytes()) for each in samples]))
        prompts += map(shared_length, samples[::2], samples[1::2]) if has_pairs else [0] * len(samples)
    by_row = np.concatenate(lengths).reshape(-1, 1 + has_pairs)
    has_copies = len(np.unique(np.concatenate(digests))) < by_row.size
    common = 0 if opening is None else len(opening)
    return RowSizes(by_row.sum(1), np.array(prompts, int), common, int(by_row.max(initial=0)), has_copies)


def most_tokens(rows: RowSizes, batch_size: int, may_repeat: bool, has_graphs: bool) -> BatchTokens:
    """Bound every batch of up to `batch_size` rows. With `may_repeat`, it can have one row several times."""
    if not len(rows.real):
        return BatchTokens(0, 0)

    def highest(of_real: float, of_shared: float) -> np.ndarray:
        """Return for each number of rows the highest `of_real * real - of_shared * shared` of a batch."""
        values = np.sort(of_real * rows.real - of_shared * rows.prompts)[::-1]
        sums = (values[:1].repeat(batch_size) if may_repeat else values[:batch_size]).cumsum()
        return sums - of_shared * rows.opening * np.arange(len(sums))

    def unshared(least: float) -> int:
        """Bound the real tokens of a batch that shares less than the part `least` of them.

        In such a batch `least * real - shared` is positive, so adding any multiple of that to `real` gives a bound.
        """
        return int(np.min([highest(1 + each * least, each) for each in _MULTIPLIERS], axis=0).max())

    bounds = [int(highest(1, 1).max()), unshared(max(tokens.LEAST_SHARED, unpad.LEAST_SAVED))]
    if has_graphs:
        bounds.append(min(unshared(buckets.LEAST_SAVED), replay.MOST_TOKENS))
    return BatchTokens(max(bounds), int(highest(1, 0)[-1]))
