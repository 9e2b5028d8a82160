"""Keep the samples of one chat together, so that a batch computes the history that they share once.

A template that drops earlier reasoning makes a sample of each answer, with all that precedes it.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from logitless.finetune.data.samples import shared_length
from logitless.finetune.data.store import Stored

# Of the shorter sample. Below it the saving is not worth batches that are less varied.
LEAST_SHARED = 1 / 4


def related(samples: Iterable[Stored]) -> Iterator[list[Stored]]:
    """Part the samples, in order, into runs in which each has much of the history of the one before it."""
    run: list[Stored] = []
    for each in samples:
        if run and not _shares_history(run[-1], each):
            yield run
            run = []
        run.append(each)
    if run:
        yield run


def _shares_history(one: Stored, other: Stored) -> bool:
    first, second = one.sample.input_ids, other.sample.input_ids
    least = LEAST_SHARED * min(len(first), len(second))
    return one.document == other.document and shared_length(first, second) >= least


class HistorySampler:
    """Shuffles runs of rows, which have the given `sizes`, and fits each into one batch as far as possible."""

    def __init__(self, sizes: list[int], batch_size: int, seed: int, epoch: Callable[[], int]) -> None:
        """`epoch` is asked for, since a resumed run on several ranks never calls a sampler's `set_epoch`."""
        self.batch_size, self.seed, self.epoch, self.rows = batch_size, seed, epoch, sum(sizes)
        self.runs = list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))

    def runs_in(self, epoch: int) -> list[range]:
        return self.runs

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[int]:
        yield from self.order(self.epoch())

    def order(self, epoch: int) -> Iterator[int]:
        size = self.batch_size
        rng = np.random.default_rng([self.seed, epoch])
        pieces = [run[at : at + size] for run in self.runs_in(epoch) for at in range(0, len(run), size)]
        by_room: dict[int, list[list[int]]] = defaultdict(list)
        shuffled = (pieces[index] for index in rng.permutation(len(pieces)))
        for piece in sorted(shuffled, key=len, reverse=True):  # Best fit, longest first.
            room = next((room for room in range(len(piece), self.batch_size) if by_room[room]), self.batch_size)
            batch = by_room[room].pop() if room < self.batch_size else []
            by_room[room - len(piece)].append([*batch, *piece])
        # What did not come out even is cut into batches where it falls. Those must not all come at the epoch's end.
        batches = by_room.pop(0, [])
        rest = [row for unfilled in by_room.values() for batch in unfilled for row in batch]
        whole = len(rest) - len(rest) % self.batch_size
        batches += [rest[at : at + self.batch_size] for at in range(0, whole, self.batch_size)]
        yield from (row for index in rng.permutation(len(batches)) for row in batches[index])
        yield from rest[whole:]
