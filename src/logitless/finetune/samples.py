"""A training sample, and the two ways to make one fit `max_length`."""

import dataclasses
from collections.abc import Iterable, Sequence

IGNORE = -100


@dataclasses.dataclass(frozen=True)
class Sample:
    """`labels` repeats `input_ids` where the token is a target. The model shifts them, so the first never is one."""

    input_ids: list[int]
    labels: list[int]

    @classmethod
    def of(cls, ids: list[int], is_target: list[bool]) -> "Sample":
        return cls(ids, [token if position and is_target[position] else IGNORE for position, token in enumerate(ids)])

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        return len(self) - self.labels.count(IGNORE)

    def take(self, positions: Iterable[int]) -> "Sample":
        kept = list(positions)
        return Sample.of([self.input_ids[i] for i in kept], [self.labels[i] != IGNORE for i in kept])


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the prefix that two texts, or two lists of ids, have in common."""
    shorter = min(len(first), len(second))
    return next((position for position in range(shorter) if first[position] != second[position]), shorter)


def split_into_windows(sample: Sample, max_length: int) -> list[Sample]:
    """Each window starts on the last token of the one before, so that every target is trained exactly once."""
    starts = range(0, len(sample) - 1, max_length - 1)
    return [sample.take(range(start, min(start + max_length, len(sample)))) for start in starts]


def cut_to_length(sample: Sample, max_length: int, bos_id: int | None) -> Sample:
    """Cut the oldest context before any target, since cutting from the right alone removes what is to be learnt.

    A quarter of `max_length` stays for context: an answer with no question at all teaches the wrong thing.
    """
    if len(sample) <= max_length:
        return sample
    targets = [position for position, label in enumerate(sample.labels) if label != IGNORE]
    context, end = targets[0], targets[-1] + 1
    skip = max(0, min(end - max_length, context - max(1, max_length // 4)))
    head = 1 if sample.input_ids[0] == bos_id else 0
    return sample.take([*range(head), *range(head + skip, min(end, skip + max_length))])
