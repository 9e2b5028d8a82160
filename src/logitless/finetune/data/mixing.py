"""Weigh the sources of a run. The rows are stored once, and each epoch takes more or fewer of them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from logitless.finetune.data.histories import HistorySampler
from logitless.finetune.errors import counted


@dataclasses.dataclass(frozen=True)
class Portion:
    """The training rows that come from one entry of `data`."""

    name: str
    weight: float
    rows: int
    targets: int

    @property
    def in_an_epoch(self) -> int:
        return max(round(self.weight * self.rows), min(self.rows, 1))

    @property
    def targets_in_an_epoch(self) -> float:
        """Count them on average."""
        return self.targets * self.in_an_epoch / max(self.rows, 1)


def describe_mix(portions: list[Portion]) -> list[str]:
    if len(portions) == 1 and portions[0].weight == 1:
        return []
    total = sum(each.targets_in_an_epoch for each in portions) or 1
    return [
        f"  {each.name}: {counted(each.rows, 'row')}, {each.in_an_epoch:,} in an epoch, "
        f"{each.targets_in_an_epoch / total:.1%} of its targets"
        for each in portions
    ]


class MixSampler(HistorySampler):
    """Each source is an endless series of shuffled passes over its rows, and an epoch takes up where the last ended."""

    def __init__(
        self, portions: list[Portion], sizes: list[int], batch_size: int, seed: int, epoch: Callable[[], int]
    ) -> None:
        super().__init__(sizes, batch_size, seed, epoch)
        self.portions, self.rows = portions, sum(each.in_an_epoch for each in portions)
        ends = np.searchsorted([run.start for run in self.runs], np.cumsum([each.rows for each in portions]))
        self.runs_of = [self.runs[start:end] for start, end in itertools.pairwise([0, *ends])]

    def runs_in(self, epoch: int) -> list[range]:
        return [run for at, each in enumerate(self.portions) if each.rows for run in self.taken(at, epoch)]

    def taken(self, source: int, epoch: int) -> Iterator[range]:
        """Yield the runs of rows that `epoch` has of a source. The first and the last may be cut."""
        portion, runs = self.portions[source], self.runs_of[source]
        first, skipped = divmod(epoch * portion.in_an_epoch, portion.rows)
        left = portion.in_an_epoch
        for number in itertools.count(first):
            for index in np.random.default_rng([self.seed, number, source + 1]).permutation(len(runs)):
                yield (run := runs[index][skipped : skipped + left])
                skipped, left = max(skipped - len(runs[index]), 0), left - len(run)
                if not left:
                    return
