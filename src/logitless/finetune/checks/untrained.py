"""Find the rows of an embedding table that pre-training never touched.

Weight decay takes such rows to zero, or the softmax pushes them all the same way until they coincide. Comparing every
pair would take minutes, so rows are projected to a few random directions and sorted by the signs of some of them.
Rows that nearly coincide share those signs, and so become neighbours.
"""

import dataclasses

import torch

from logitless.finetune.checks.tables import Table
from logitless.finetune.model.new_tokens import NEAR_ZERO

# Of the median distance from the mean row. In SmolLM2-135M, untrained rows lie within 0.03 of another, and the
# markers that instruction tuning has trained lie beyond 0.16.
NEAR_DUPLICATE = 0.05
DIRECTIONS = 96
SIGNS = 24
# A pair at the threshold shares 24 signs two times in three, so that all the sorts miss it once in 10,000 times.
SORTS = 8


@dataclasses.dataclass(frozen=True)
class Untrained:
    """A row's norm as a share of the median; or its twin, and their distance as a share of the spread."""

    near_zero: dict[int, float]
    twins: dict[int, tuple[int, float]]


def find_untrained(table: Table) -> Untrained:
    generator = torch.Generator().manual_seed(0)
    norms, sketches, directions = [], [], None
    for block in table.blocks():
        if directions is None:
            directions = torch.randn(block.shape[1], DIRECTIONS, generator=generator)
        norms.append(block.norm(dim=1))
        sketches.append(block @ directions)
    sizes = torch.cat(norms)
    # Rows that are exactly zero may be most of a padded table.
    sizes = sizes / sizes[sizes > 0].median()
    is_zero = ~(sizes >= NEAR_ZERO) | sizes.isinf()  # A row that is not finite is as ruinous.
    near_zero = {index: float(sizes[index]) for index in is_zero.nonzero().flatten().tolist()}
    others = (~is_zero).nonzero().flatten()
    return Untrained(near_zero, find_twins(torch.cat(sketches)[others], others, generator))


def find_twins(sketch: torch.Tensor, ids: torch.Tensor, generator: torch.Generator) -> dict[int, tuple[int, float]]:
    if len(sketch) < 2:
        return {}
    spread = (sketch - sketch.mean(0)).norm(dim=1).median()
    twins: dict[int, tuple[int, float]] = {}
    for _ in range(SORTS):
        first, *chosen = torch.randperm(DIRECTIONS, generator=generator)[: SIGNS + 1].tolist()
        codes = ((sketch[:, chosen] > 0) * 2 ** torch.arange(SIGNS)).sum(1)
        order = sketch[:, first].argsort()
        order = order[codes[order].argsort(stable=True)]
        distances = sketch[order].diff(dim=0).norm(dim=1) / spread
        close = (distances < NEAR_DUPLICATE).nonzero().flatten()
        pairs = zip(ids[order[close]].tolist(), ids[order[close + 1]].tolist(), distances[close].tolist(), strict=True)
        for one, other, distance in pairs:
            twins.setdefault(one, (other, distance))
            twins.setdefault(other, (one, distance))
    return twins
