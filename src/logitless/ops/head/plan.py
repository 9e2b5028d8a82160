"""How to cut the `[tokens, vocabulary]` matrix into tiles that fit the scratch memory.

A sweep over chunks of tokens, each against the whole vocabulary, can measure a row and use it at once: three
products in all. But it adds to the weight's gradient once a chunk, and in 16 bits that rounding builds up.
A sweep over blocks of the vocabulary writes each block of that gradient once and needs little memory, but it
must know the rows' statistics, which costs a fourth product. Between the two, the first kind can keep its block
in the end of the weight's gradient and leave only that end to the second kind.
"""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

from logitless.ops.head.routes.route import Route, padded
from logitless.ops.matmul import slab_bytes

# Adding k chunks in bf16 gives an error of about 1.7e-3 * sqrt((k + 1) / 2). Eight keep the total under 5e-3.
NARROW_CHUNKS = 8
# The BLAS library splits a product with a smaller result along its depth, and may add the parts in 16 bits.
NARROW_ENTRIES = 2**23
TOKEN_BYTES = 160  # the statistics, the coefficients and their temporaries
ROW_MULTIPLE, COLUMN_MULTIPLE = 128, 256
# For ranking schedules, in units of one multiply-add: moving a byte, and a tile's launches on the device and the host.
BYTE_COST, TILE_COST, HOST_COST = 100, 5e9, 1.5e11


class Sweep(NamedTuple):
    rows: int
    columns: int
    inputs: bool  # computes the gradients that have a row for each token
    weights: bool  # computes those that have a row for each vocabulary entry
    wide: bool = False  # adds the latter up in fp32, whatever their dtype
    start: int = 0  # the columns that it covers
    stop: int | None = None
    borrow: int | None = None  # from this row on, the weight's gradient holds the block and is left for later


@dataclass(frozen=True)
class Size:
    tokens: int
    vocab: int
    depth: int  # the hidden size, plus any low rank
    item: int  # bytes of an operand's entry
    copied: int  # bytes that gathering and casting a token's inputs take, for each entry
    narrow: int  # the columns of weight gradients that are wanted in 16 bits
    thinnest: int  # the fewest columns of any of those; 0 if one cannot be added up in the products' dtype
    lendable: int  # bytes in a row of the weight's gradient; 0 without one
    scaled: bool  # whether the inputs are rescaled for fp16's sake
    stats: int  # statistics to measure; 0 when they are known
    native: bool  # see `products.is_native`
    block_item: int | None = None  # bytes of the block's entry, if not an operand's


class Budget(NamedTuple):
    limit: int
    strict: bool  # whether an fp32 copy of the whole weight gradient counts


@lru_cache(maxsize=256)
def plan(size: Size, route: Route, budget: Budget, *, inputs: bool, weights: bool) -> list[Sweep]:
    """The fastest schedule that fits. Its first sweep can measure."""
    planner = _Planner(size, route, budget)
    single = planner.by_tokens(inputs, weights)
    if single is not None and (not weights or (size.stats and not budget.strict)):
        return [single]
    schedules = [] if single is None else [[single]]
    if weights:
        schedules += planner.with_blocks(inputs)
    if not schedules:
        raise ValueError(
            f"scratch_bytes={budget.limit} is too small for {size.tokens} tokens, a hidden size of {size.depth} and a "
            f"vocabulary of {size.vocab}: {planner.enough()} would do"
        )
    return min(schedules, key=lambda schedule: sum(map(planner.time, schedule)))


@dataclass(frozen=True)
class _Planner:
    size: Size
    route: Route
    budget: Budget

    def by_tokens(self, inputs: bool, weights: bool) -> Sweep | None:
        for wide in (False, True):
            sweep = partial(Sweep, columns=self.size.vocab, inputs=inputs, weights=weights, wide=wide)
            found = self.largest(sweep, self.size.tokens, ROW_MULTIPLE)
            if found and (wide or not self.needs_width(found)):
                return found
        return None

    def with_blocks(self, inputs: bool) -> Iterator[list[Sweep]]:
        firsts: list[Sweep | None] = [None]
        if inputs or self.size.stats:
            firsts = [sweep for sweep in (self.by_tokens(inputs, False), *self.borrowing(inputs)) if sweep]
        if blocks := self.by_vocabulary(False):
            for first in firsts:
                rest = blocks._replace(start=first.borrow or 0) if first else blocks
                for sweeps in ([rest], self.in_stages(rest)):
                    yield [first, *sweeps] if first else sweeps
        if inputs and not self.size.stats and (both := self.by_vocabulary(True)):
            yield [both]

    def by_vocabulary(self, inputs: bool) -> Sweep | None:
        """The widest blocks that fit, for all the tokens at once, for half of them, and so on while that helps."""
        best, rows = None, self.size.tokens
        while rows:
            found = self.largest(partial(self.block_sweep, rows, inputs), self.size.vocab, COLUMN_MULTIPLE)
            if found and best and self.time(found) >= self.time(best):
                break
            best, rows = found or best, -(-rows // 2) if rows > 1 else 0
        return best

    def block_sweep(self, rows: int, inputs: bool, columns: int) -> Sweep:
        sweep = Sweep(rows, columns, inputs, True)
        return sweep._replace(wide=self.needs_width(sweep))

    def in_stages(self, blocks: Sweep) -> list[Sweep]:
        """Wider blocks than fit the scratch: a third of the remaining rows at a time, borrowing the rest."""
        size, start = self.size, blocks.start
        stop = (2 * start + size.vocab) // 3 // COLUMN_MULTIPLE * COLUMN_MULTIPLE
        columns = (size.vocab - stop) * size.lendable // (blocks.rows * size.item) // COLUMN_MULTIPLE * COLUMN_MULTIPLE

        def sweep(columns: int) -> Sweep:
            return self.block_sweep(blocks.rows, False, columns)._replace(start=start, stop=stop, borrow=stop)

        columns = min(columns, stop - start)
        stage = self.largest(sweep, columns, COLUMN_MULTIPLE) if columns > blocks.columns else None
        if stage is None or stage.columns <= blocks.columns:
            return [blocks]
        return [stage, *self.in_stages(blocks._replace(start=stop))]

    def borrowing(self, inputs: bool) -> Iterator[Sweep]:
        size = self.size
        row_bytes = padded(size.vocab) * size.item

        def sweep(rows: int) -> Sweep | None:
            spare = size.vocab - -(-rows * row_bytes // size.lendable)
            if spare < 0:
                return None
            made = Sweep(rows, size.vocab, inputs, True, borrow=spare // COLUMN_MULTIPLE * COLUMN_MULTIPLE)
            return made._replace(borrow=0) if self.needs_width(made) else made

        for chunks in (1, NARROW_CHUNKS) if size.lendable else ():
            if found := self.largest(sweep, -(-size.tokens // chunks), ROW_MULTIPLE):
                yield found

    def largest(self, sweep: Callable[[int], Sweep | None], length: int, multiple: int) -> Sweep | None:
        """With a step that fits and covers `length` in the fewest parts, nearly equal and whole numbers of tiles."""

        def fits(step: int) -> bool:
            made = sweep(step)
            return made is not None and self.fits(made)

        if fits(length):
            return sweep(length)
        unit = multiple if multiple < length and fits(multiple) else 1
        steps = range(unit, length, unit)
        count = bisect.bisect_left(steps, True, key=lambda step: not fits(step))
        if not count:
            return None
        even = -(-length // (-(-length // steps[count - 1]) * unit)) * unit
        return sweep(even if fits(even) else steps[count - 1])

    def trained(self, sweep: Sweep) -> int:
        """The rows of the weight's gradient that one tile adds to."""
        return sweep.weights * (sweep.columns if sweep.borrow is None else min(sweep.columns, sweep.borrow))

    def needs_width(self, sweep: Sweep) -> bool:
        size, trained = self.size, self.trained(sweep)
        risky = size.tokens > NARROW_CHUNKS * sweep.rows or trained * size.thinnest <= NARROW_ENTRIES
        # The last vocabulary block can be of any size, and in fp16 a split product's parts would overflow.
        return trained * size.narrow > 0 and (risky or (size.scaled and sweep.columns < size.vocab))

    def fits(self, sweep: Sweep) -> bool:
        return self.scratch(sweep) <= self.budget.limit

    def scratch(self, sweep: Sweep) -> int:
        size, rows, columns = self.size, sweep.rows, sweep.columns
        block, whole = sweep.inputs or sweep.weights, columns == size.vocab
        chunk, total_item = rows * size.depth, max(size.item, 4)
        held = size.tokens * TOKEN_BYTES + chunk * size.copied
        if block and sweep.borrow is None:
            held += rows * padded(columns) * (size.block_item or size.item)
        if sweep.inputs and not whole:
            held += size.tokens * size.depth * total_item
        if sweep.wide and (self.budget.strict or not whole):
            held += columns * size.narrow * 4
        # These come one after another: the route's own, the scaled inputs, and the inputs' gradient with its cast.
        passing = [self.route.scratch_bytes(rows, columns, stats=size.stats if whole else 0, block=block)]
        if sweep.weights and (size.scaled or (whole and size.stats)):
            passing.append((chunk + size.depth) * (size.item + (2 + size.copied if size.scaled else 0)))
        if sweep.inputs:
            passing.append(chunk * ((total_item if whole else 0) + (size.item if size.copied or not whole else 0)))
        # Without native products, mixed dtypes are widened in temporaries too.
        return held + max(passing) + (0 if size.native else slab_bytes(rows, columns, size.depth) + 8 * chunk)

    def enough(self) -> int:
        """For any pass of this call, whichever gradients it wants."""
        worst = replace(self, size=replace(self.size, narrow=self.size.depth + 1, scaled=True))
        return max(map(worst.scratch, (Sweep(1, self.size.vocab, True, False), Sweep(1, 1, False, True, True))))

    def time(self, sweep: Sweep) -> float:
        size, width = self.size, (sweep.stop or self.size.vocab) - sweep.start
        chunks, blocks = -(-size.tokens // sweep.rows), -(-width // sweep.columns)
        trained = width * self.trained(sweep) / sweep.columns
        multiplied = width * (1 + sweep.inputs) + trained
        # Each chunk reads the weight again and adds to its gradient; each block does the same for the inputs.
        total_item = size.item if size.narrow and not sweep.wide else 4
        per_chunk = width * (1 + sweep.inputs) * size.item + trained * 2 * total_item
        per_block = size.tokens * ((1 + sweep.weights) * size.item + 2 * size.copied + sweep.inputs * 8)
        moved = chunks * per_chunk + blocks * per_block
        busy = size.depth * (size.tokens * multiplied + BYTE_COST * moved)
        return max(busy, HOST_COST * chunks * blocks) + TILE_COST * chunks * blocks
