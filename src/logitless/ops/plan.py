"""How to cut the `[tokens, vocabulary]` matrix into tiles that fit the scratch memory.

A sweep over chunks of tokens, each against the whole vocabulary, can measure a row and use it at once: three
products in all. But it adds to the weight's gradient once a chunk, and in 16 bits that rounding builds up.
A sweep over blocks of the vocabulary writes each block of that gradient once and needs little memory, but it
must know the rows' statistics, which costs a fourth product.
"""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from logitless.ops.products import slab_bytes
from logitless.ops.routes.route import Route, padded

# Adding k chunks in bf16 gives an error of about 1.7e-3 * sqrt((k + 1) / 2). Eight keep the total under 5e-3.
NARROW_CHUNKS = 8
# The BLAS library splits a product with a smaller result along its depth, and may add the parts in 16 bits.
NARROW_ENTRIES = 2**23
TOKEN_BYTES = 160  # the statistics, the coefficients and their temporaries
# For ranking schedules, in units of one multiply-add: moving a byte, and the launches of a tile.
BYTE_COST, TILE_COST = 100, 3e10


class Sweep(NamedTuple):
    rows: int
    columns: int
    inputs: bool  # computes the gradients that have a row for each token
    weights: bool  # computes those that have a row for each vocabulary entry
    wide: bool = False  # adds the latter up in fp32, whatever their dtype


@dataclass(frozen=True)
class Size:
    tokens: int
    vocab: int
    depth: int  # the hidden size, plus any low rank
    item: int  # bytes of an operand's entry
    copied: int  # bytes that gathering and casting a token's inputs take, for each entry
    narrow: int  # the columns of weight gradients that are wanted in 16 bits
    stats: int  # statistics to measure; 0 when they are known
    native: bool  # see `products.is_native`


class Budget(NamedTuple):
    limit: int
    strict: bool  # the default budget leaves out an fp32 weight gradient; the caller's own covers everything


def plan(size: Size, route: Route, budget: Budget, *, inputs: bool, weights: bool) -> list[Sweep]:
    """The fastest schedule that fits. Its first sweep can measure."""
    planner = _Planner(size, route, budget)
    single = planner.by_tokens(inputs, weights)
    if single is not None and (not weights or (size.stats and not budget.strict)):
        return [single]
    schedules = [[single]]
    if weights:
        first = [planner.by_tokens(inputs, False)] if inputs or size.stats else []
        schedules += [[*first, blocks] for blocks in planner.by_vocabulary(False)]
        if inputs and not size.stats:
            schedules += [[blocks] for blocks in planner.by_vocabulary(True)]
    fitting = [[sweep for sweep in schedule if sweep] for schedule in schedules if None not in schedule]
    if not fitting:
        raise ValueError(
            f"scratch_bytes={budget.limit} is too small for {size.tokens} tokens, a hidden size of {size.depth} and a "
            f"vocabulary of {size.vocab}: it takes at least {planner.least(inputs, weights)}"
        )
    return min(fitting, key=lambda schedule: sum(map(planner.time, schedule)))


@dataclass(frozen=True)
class _Planner:
    size: Size
    route: Route
    budget: Budget

    def by_tokens(self, inputs: bool, weights: bool) -> Sweep | None:
        size = self.size
        for wide in (False, True):
            sweep = Sweep(size.tokens, size.vocab, inputs, weights, wide)
            rows = _even_step(size.tokens, 128, lambda rows: self.fits(sweep._replace(rows=rows)))  # noqa: B023
            if rows and wide >= self.needs_width(sweep._replace(rows=rows)):
                return sweep._replace(rows=rows)
        return None

    def by_vocabulary(self, inputs: bool) -> Iterator[Sweep]:
        """The widest blocks that fit, for all the tokens at once, for half of them, and so on."""
        rows, found = self.size.tokens, 0
        while rows and found < 3:

            def sweep(columns: int, rows: int = rows) -> Sweep:
                narrow = Sweep(rows, columns, inputs, True)
                return narrow._replace(wide=self.needs_width(narrow))

            columns = _even_step(self.size.vocab, 256, lambda columns: self.fits(sweep(columns), blocked=True))
            if columns:
                found += columns >= min(256, self.size.vocab)
                yield sweep(columns)
            rows = -(-rows // 2) if rows > 1 else 0

    def needs_width(self, sweep: Sweep) -> bool:
        many = self.size.tokens > NARROW_CHUNKS * sweep.rows
        return sweep.weights and self.size.narrow > 0 and (many or sweep.columns * self.size.depth <= NARROW_ENTRIES)

    def fits(self, sweep: Sweep, blocked: bool = False) -> bool:
        return self.scratch(sweep, blocked) <= self.budget.limit

    def scratch(self, sweep: Sweep, blocked: bool) -> int:
        size, rows, columns = self.size, sweep.rows, sweep.columns
        block, total_item = sweep.inputs or sweep.weights, max(size.item, 4)
        need = self.route.scratch_bytes(rows, columns, stats=0 if blocked else size.stats, block=block)
        need += size.tokens * TOKEN_BYTES + rows * size.depth * size.copied
        if block:
            need += rows * padded(columns) * size.item + rows * size.depth * size.item
        if sweep.inputs:
            need += (size.tokens if columns < size.vocab else rows) * size.depth * total_item
        if sweep.wide and (self.budget.strict or blocked):
            need += columns * size.narrow * 4
        return need + (0 if size.native else slab_bytes(rows, columns, size.depth))

    def least(self, inputs: bool, weights: bool) -> int:
        whole_row = self.scratch(Sweep(1, self.size.vocab, inputs, False), False)
        return max(whole_row, self.scratch(Sweep(1, 1, False, True, True), True) if weights else 0)

    def time(self, sweep: Sweep) -> float:
        size = self.size
        chunks, blocks = -(-size.tokens // sweep.rows), -(-size.vocab // sweep.columns)
        products = 1 + sweep.inputs + sweep.weights
        # Each chunk reads the weight again and adds to its gradient; each block does the same for the inputs.
        total_item = size.item if size.narrow and not sweep.wide else 4
        per_chunk = size.vocab * ((1 + sweep.inputs) * size.item + sweep.weights * 2 * total_item)
        per_block = size.tokens * ((1 + sweep.weights) * size.item + 2 * size.copied + sweep.inputs * 8)
        moved = chunks * per_chunk + blocks * per_block
        return size.depth * (products * size.tokens * size.vocab + BYTE_COST * moved) + TILE_COST * chunks * blocks


def _even_step(size: int, multiple: int, fits: Callable[[int], bool]) -> int:
    """A step that fits and covers `size` in the fewest parts, nearly equal and a whole number of tiles; 0 if none."""
    if fits(size):
        return size
    unit = multiple if multiple < size and fits(multiple) else 1
    steps = range(unit, size, unit)
    count = bisect.bisect_left(steps, True, key=lambda step: not fits(step))
    if not count or not fits(steps[count - 1]):
        return 0
    parts = -(-size // steps[count - 1])
    even = -(-size // (parts * unit)) * unit
    return even if fits(even) else steps[count - 1]
