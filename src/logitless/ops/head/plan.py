"""How to cut the `[tokens, vocabulary]` matrix into tiles that fit the scratch memory.

A pass over chunks of tokens, each against the whole vocabulary, can compute a row's statistics and use them at once:
three matmuls in all. But it adds to the weight's gradient once a chunk, and in 16 bits that rounding builds up.
A pass over blocks of the vocabulary writes each block of that gradient once and needs little memory, but it
must know the rows' statistics, which costs a fourth matmul. Between the two, the first kind can keep its dlogits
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
MAX_16BIT_CHUNKS = 8
# The BLAS library splits a matmul with a smaller result along K, and may add the parts in 16 bits.
SPLIT_K_ENTRIES = 2**23
TOKEN_BYTES = 160  # the statistics, the coefficients and their temporaries
ROW_MULTIPLE, COLUMN_MULTIPLE = 128, 256
# For ranking schedules, in units of one multiply-add: moving a byte, and a tile's launches on the device and the host.
BYTE_COST, TILE_COST, HOST_COST = 100, 5e9, 1.5e11


class TilePass(NamedTuple):
    rows: int
    columns: int
    inputs: bool  # computes the gradients that have a row for each token
    weights: bool  # computes those that have a row for each vocabulary entry
    fp32: bool = False  # adds the latter up in fp32, whatever their dtype
    start: int = 0  # the columns that it covers
    stop: int | None = None
    borrow: int | None = None  # from this row on, the weight's gradient holds the block and is left for later


@dataclass(frozen=True)
class Size:
    tokens: int
    vocab: int
    hidden_size: int  # with LoRA's rank added
    item: int  # bytes of an operand's entry
    copied: int  # bytes that gathering and casting a token's inputs take, for each entry
    columns_16bit: int  # the columns of weight gradients that are wanted in 16 bits
    fewest_16bit: int  # the fewest columns of any of those; 0 if one cannot be added up in the matmuls' dtype
    lendable: int  # bytes in a row of the weight's gradient; 0 without one
    scaled: bool  # whether the inputs are rescaled for fp16's sake
    stats: int  # statistics to compute; 0 when they are known
    native: bool  # see `matmul.is_native`
    block_item: int | None = None  # bytes of the block's entry, if not an operand's


class Budget(NamedTuple):
    limit: int
    strict: bool  # whether an fp32 copy of the whole weight gradient counts


@lru_cache(maxsize=256)
def plan(size: Size, route: Route, budget: Budget, *, inputs: bool, weights: bool) -> list[TilePass]:
    """Return the fastest schedule that fits the budget. Its first pass can compute the statistics."""
    planner = _Planner(size, route, budget)
    single = planner.by_tokens(inputs, weights)
    if single is not None and (not weights or (size.stats and not budget.strict)):
        return [single]
    schedules = [] if single is None else [[single]]
    if weights:
        schedules += planner.with_blocks(inputs)
    if not schedules:
        raise ValueError(
            f"scratch_bytes={budget.limit} is too small for {size.tokens} tokens, a hidden size of "
            f"{size.hidden_size} and a vocabulary of {size.vocab}: {planner.enough()} would do"
        )
    return min(schedules, key=lambda schedule: sum(map(planner.time, schedule)))


@dataclass(frozen=True)
class _Planner:
    size: Size
    route: Route
    budget: Budget

    def by_tokens(self, inputs: bool, weights: bool) -> TilePass | None:
        for fp32 in (False, True):
            tiling = partial(TilePass, columns=self.size.vocab, inputs=inputs, weights=weights, fp32=fp32)
            found = self.largest(tiling, self.size.tokens, ROW_MULTIPLE)
            if found and (fp32 or not self.needs_fp32(found)):
                return found
        return None

    def with_blocks(self, inputs: bool) -> Iterator[list[TilePass]]:
        firsts: list[TilePass | None] = [None]
        if inputs or self.size.stats:
            firsts = [tiling for tiling in (self.by_tokens(inputs, False), *self.borrowing(inputs)) if tiling]
        if blocks := self.by_vocabulary(False):
            for first in firsts:
                rest = blocks._replace(start=first.borrow or 0) if first else blocks
                for passes in ([rest], self.in_stages(rest)):
                    yield [first, *passes] if first else passes
        if inputs and not self.size.stats and (both := self.by_vocabulary(True)):
            yield [both]

    def by_vocabulary(self, inputs: bool) -> TilePass | None:
        """Find the widest blocks that fit, for all the tokens at once, for half of them, and so on while that helps."""
        best, rows = None, self.size.tokens
        while rows:
            found = self.largest(partial(self.block_pass, rows, inputs), self.size.vocab, COLUMN_MULTIPLE)
            if found and best and self.time(found) >= self.time(best):
                break
            best, rows = found or best, -(-rows // 2) if rows > 1 else 0
        return best

    def block_pass(self, rows: int, inputs: bool, columns: int) -> TilePass:
        tiling = TilePass(rows, columns, inputs, True)
        return tiling._replace(fp32=self.needs_fp32(tiling))

    def in_stages(self, blocks: TilePass) -> list[TilePass]:
        """Use wider blocks than fit the scratch: a third of the remaining rows at a time, borrowing the rest."""
        size, start = self.size, blocks.start
        stop = (2 * start + size.vocab) // 3 // COLUMN_MULTIPLE * COLUMN_MULTIPLE
        columns = (size.vocab - stop) * size.lendable // (blocks.rows * size.item) // COLUMN_MULTIPLE * COLUMN_MULTIPLE

        def tiling(columns: int) -> TilePass:
            return self.block_pass(blocks.rows, False, columns)._replace(start=start, stop=stop, borrow=stop)

        columns = min(columns, stop - start)
        stage = self.largest(tiling, columns, COLUMN_MULTIPLE) if columns > blocks.columns else None
        if stage is None or stage.columns <= blocks.columns:
            return [blocks]
        return [stage, *self.in_stages(blocks._replace(start=stop))]

    def borrowing(self, inputs: bool) -> Iterator[TilePass]:
        size = self.size
        row_bytes = padded(size.vocab) * size.item

        def tiling(rows: int) -> TilePass | None:
            free = size.vocab - -(-rows * row_bytes // size.lendable)
            if free < 0:
                return None
            made = TilePass(rows, size.vocab, inputs, True, borrow=free // COLUMN_MULTIPLE * COLUMN_MULTIPLE)
            return made._replace(borrow=0) if self.needs_fp32(made) else made

        for chunks in (1, MAX_16BIT_CHUNKS) if size.lendable else ():
            if found := self.largest(tiling, -(-size.tokens // chunks), ROW_MULTIPLE):
                yield found

    def largest(self, tiling: Callable[[int], TilePass | None], length: int, multiple: int) -> TilePass | None:
        """Find the step that fits and covers `length` in the fewest parts, nearly equal and a `multiple` each."""

        def fits(step: int) -> bool:
            made = tiling(step)
            return made is not None and self.fits(made)

        if fits(length):
            return tiling(length)
        unit = multiple if multiple < length and fits(multiple) else 1
        steps = range(unit, length, unit)
        count = bisect.bisect_left(steps, True, key=lambda step: not fits(step))
        if not count:
            return None
        even = -(-length // (-(-length // steps[count - 1]) * unit)) * unit
        return tiling(even if fits(even) else steps[count - 1])

    def trained(self, tiling: TilePass) -> int:
        """Count the rows of the weight's gradient that one tile adds to."""
        return tiling.weights * (tiling.columns if tiling.borrow is None else min(tiling.columns, tiling.borrow))

    def needs_fp32(self, tiling: TilePass) -> bool:
        size, trained = self.size, self.trained(tiling)
        risky = size.tokens > MAX_16BIT_CHUNKS * tiling.rows or trained * size.fewest_16bit <= SPLIT_K_ENTRIES
        # The last vocabulary block can be of any size, and in fp16 a split matmul's parts would overflow.
        return trained * size.columns_16bit > 0 and (risky or (size.scaled and tiling.columns < size.vocab))

    def fits(self, tiling: TilePass) -> bool:
        return self.scratch(tiling) <= self.budget.limit

    def scratch(self, tiling: TilePass) -> int:
        size, rows, columns = self.size, tiling.rows, tiling.columns
        block, whole = tiling.inputs or tiling.weights, columns == size.vocab
        chunk, total_item = rows * size.hidden_size, max(size.item, 4)
        held = size.tokens * TOKEN_BYTES + chunk * size.copied
        if block and tiling.borrow is None:
            held += rows * padded(columns) * (size.block_item or size.item)
        if tiling.inputs and not whole:
            held += size.tokens * size.hidden_size * total_item
        if tiling.fp32 and (self.budget.strict or not whole):
            held += columns * size.columns_16bit * 4
        # These come one after another: the route's own, the scaled inputs, and the inputs' gradient with its cast.
        passing = [self.route.scratch_bytes(rows, columns, stats=size.stats if whole else 0, block=block)]
        if tiling.weights and (size.scaled or (whole and size.stats)):
            passing.append((chunk + size.hidden_size) * (size.item + (2 + size.copied if size.scaled else 0)))
        if tiling.inputs:
            passing.append(chunk * ((total_item if whole else 0) + (size.item if size.copied or not whole else 0)))
        # Without native matmuls, mixed dtypes are upcast in temporaries too.
        return held + max(passing) + (0 if size.native else slab_bytes(rows, columns, size.hidden_size) + 8 * chunk)

    def enough(self) -> int:
        """Return bytes that suffice for any pass of this call, whichever gradients it wants."""
        worst = replace(self, size=replace(self.size, columns_16bit=self.size.hidden_size + 1, scaled=True))
        return max(map(worst.scratch, (TilePass(1, self.size.vocab, True, False), TilePass(1, 1, False, True, True))))

    def time(self, tiling: TilePass) -> float:
        size, width = self.size, (tiling.stop or self.size.vocab) - tiling.start
        chunks, blocks = -(-size.tokens // tiling.rows), -(-width // tiling.columns)
        trained = width * self.trained(tiling) / tiling.columns
        multiplied = width * (1 + tiling.inputs) + trained
        # Each chunk reads the weight again and adds to its gradient; each block does the same for the inputs.
        total_item = size.item if size.columns_16bit and not tiling.fp32 else 4
        per_chunk = width * (1 + tiling.inputs) * size.item + trained * 2 * total_item
        per_block = size.tokens * ((1 + tiling.weights) * size.item + 2 * size.copied + tiling.inputs * 8)
        moved = chunks * per_chunk + blocks * per_block
        busy = size.hidden_size * (size.tokens * multiplied + BYTE_COST * moved)
        return max(busy, HOST_COST * chunks * blocks) + TILE_COST * chunks * blocks
