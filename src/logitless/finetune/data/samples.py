"""A training sample, and the ways to make one fit `max_length`."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from logitless.ops.checks import IGNORE_INDEX


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """`labels` repeats `input_ids` where the token is a target. The model shifts them, so the first never is one."""

    input_ids: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray, is_target: np.ndarray) -> "Sample":
        labels = np.where(is_target, ids, IGNORE_INDEX).astype(np.int32, copy=False)
        labels[:1] = IGNORE_INDEX
        return cls(ids, labels)

    @classmethod
    def trained_from(cls, ids: np.ndarray, first_target: int) -> "Sample":
        labels = ids.copy()
        labels[: max(first_target, 1)] = IGNORE_INDEX
        return cls(ids, labels)

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORE_INDEX))

    @property
    def first_target(self) -> int:
        return int(np.argmax(self.labels != IGNORE_INDEX))

    def take(self, positions: np.ndarray | slice) -> "Sample":
        labels = self.labels[positions].copy()
        labels[:1] = IGNORE_INDEX
        return Sample(self.input_ids[positions], labels)


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    shorter = min(len(first), len(second))
    different = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(different[0]) if len(different) else shorter


def marker_positions(ids: np.ndarray, triple: Sequence[int]) -> list[int] | None:
    """Find the prefix, suffix and middle markers, if `ids` has each once and in that order."""
    found = [np.flatnonzero(ids == marker) for marker in triple]
    positions = [int(each[0]) for each in found if len(each) == 1]
    return positions if len(positions) == 3 and positions == sorted(positions) else None


def split_into_windows(sample: Sample, max_length: int) -> list[Sample]:
    """Each window starts on the last token of the one before, so that every target is trained exactly once."""
    return [sample.take(slice(start, start + max_length)) for start in range(0, len(sample) - 1, max_length - 1)]


def cut_outer_ends(sample: Sample, markers: Sequence[int], max_length: int, head: int) -> Sample | None:
    """Cut what is farthest from the middle: other files, then the prefix's start and the suffix's end, evenly.

    The first `head` tokens stay. None if the markers, the middle and the end token alone are too long.
    """
    prefix_at, suffix_at, middle_at = markers
    targets = np.flatnonzero(sample.labels[middle_at + 1 :] != IGNORE_INDEX)
    middle_start = middle_at + 1 + (int(targets[0]) if len(targets) else 0)
    lead, suffix = np.arange(head, prefix_at), np.arange(suffix_at + 1, middle_at)
    # In the suffix-first order, the prefix lies between the middle marker and the middle.
    prefix = np.concatenate([np.arange(prefix_at + 1, suffix_at), np.arange(middle_at + 1, middle_start)])
    excess = max(0, len(sample) - max_length)
    room = len(prefix) + len(suffix) - max(0, excess - len(lead))
    if room < 0:
        return None
    suffix_room = min(len(suffix), max(room // 2, room - len(prefix)))
    lost = np.concatenate([lead[:excess], prefix[: len(prefix) - (room - suffix_room)], suffix[suffix_room:]])
    return sample.take(np.delete(np.arange(len(sample)), lost))


def cut_oldest(sample: Sample, max_length: int, head: int) -> Sample | None:
    """Cut from the start, since cutting from the right removes what is to be learnt.

    The first `head` tokens stay. None if the last answer does not fit with a token of context.
    """
    end = int(np.flatnonzero(sample.labels != IGNORE_INDEX)[-1]) + 1
    start = max(head, end - max_length + head)
    if start > head and not (sample.labels[start:end] == IGNORE_INDEX).any():
        return None
    kept = sample.take(np.concatenate([np.arange(head), np.arange(start, end)]))
    if start > head:
        kept.labels[head] = IGNORE_INDEX  # What came before it is gone.
    return kept
