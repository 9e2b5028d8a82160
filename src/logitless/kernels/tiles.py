"""Launch shapes, from a table. Tuning at run time would stall on every new sequence length."""

import functools
from typing import NamedTuple

from logitless.kernels import hardware


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    inner: int
    group: int  # row tiles that run together, so that they share the weight's tiles in L2
    warps: int
    stages: int
    per_multiprocessor: int
    pieces: int  # the epilogue takes the accumulator in this many pieces, to save registers and shared memory

    @property
    def piece(self) -> int:
        return self.columns // self.pieces


class RowTile(NamedTuple):
    columns: int
    warps: int


LARGE = MatmulTile(128, 256, 64, 16, 8, 4, 1, 2)
SMALL = MatmulTile(64, 64, 32, 8, 4, 4, 4, 1)


def matmul_tile(rows: int, stats: int) -> MatmulTile:
    """With more than four statistics to compute, half the accumulator at a time would spill registers."""
    if rows <= SMALL.rows:
        return SMALL
    return LARGE if stats <= 4 else LARGE._replace(pieces=4)


def row_tile(columns: int) -> RowTile:
    if columns <= 4096:
        return RowTile(1024, 4)
    # A wavefront has 64 threads, so half as many fill a block.
    return RowTile(4096, 4 if hardware.is_amd() else 8)


def pair_tile(columns: int) -> RowTile:
    """Choose a tile for a student's row and a teacher's. Few fit in memory together, so each gets more threads."""
    tile = row_tile(columns)
    return RowTile(tile.columns, 2 * tile.warps)


class MatrixTile(NamedTuple):
    rows: int
    columns: int
    warps: int

    def programs(self, height: int, width: int) -> int:
        return -(-height // self.rows) * -(-width // self.columns)


GLU, LORA = MatrixTile(1, 1024, 4), MatrixTile(32, 128, 4)
GLU_LORA, GLU_LORA_BACKWARD = MatrixTile(32, 64, 4), MatrixTile(16, 128, 4)
DROPOUT = MatrixTile(16, 256, 4)
FOUR_BIT = 512, 4
"""The words of eight codes that a program decodes, and its warps."""


class ThinTile(NamedTuple):
    ranks: int
    rows: int
    columns: int
    warps: int
    per_multiprocessor: int


DROPOUT_MATMUL, DROPOUT_MATMUL_BACKWARD = ThinTile(16, 64, 128, 4, 3), ThinTile(16, 64, 64, 4, 6)
HIGHEST_DROPOUT_RANK = HIGHEST_FP8_RANK = 64
"""A tile holds the whole rank, and a higher one would spill registers."""


@functools.cache
def dropout_tile(rank: int, backward: bool) -> ThinTile:
    if rank <= 16:
        return DROPOUT_MATMUL_BACKWARD if backward else DROPOUT_MATMUL
    return ThinTile(_power_of_two(rank), 32 if backward else 64, 64, 4, 4)


FP8_CAST, FP8_TRANSPOSE, FOUR_BIT_TRANSPOSE = MatrixTile(8, 512, 4), MatrixTile(64, 128, 4), MatrixTile(64, 64, 4)
FP8_LORA, FP8_LORA_BOTH = ThinTile(16, 64, 128, 4, 2), ThinTile(16, 256, 128, 8, 1)
FP8_GLU_BACKWARD = MatrixTile(64, 64, 4)
WIDEST_FP8_GLU = 32768
"""A row is held whole."""


@functools.cache
def fp8_row_tile(width: int) -> RowTile:
    return RowTile(2048, 4) if width <= 8192 else RowTile(4096, 16)


@functools.cache
def fp8_glu_tile(width: int) -> RowTile:
    return RowTile(1024, 4) if width <= 8192 else RowTile(4096, 16)


@functools.cache
def fp8_lora_tile(rank: int, both: bool) -> ThinTile:
    """With `both` matmuls, each band of rows writes a part of the second, so the bands are tall."""
    tile = FP8_LORA_BOTH if both else FP8_LORA
    return tile if rank <= 16 else tile._replace(ranks=_power_of_two(rank), columns=64)


class NormTile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int  # rows that the backward has on their way from memory
    per_multiprocessor: int


WIDEST_NORM = 8192
"""A row is held whole, and the backward of a wider one would spill registers."""


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


@functools.cache
def norm_tile(width: int) -> NormTile:
    columns = _power_of_two(width)
    # At these widths a larger tile's backward takes so many registers that only one program fits a multiprocessor.
    entries = 2048 if 512 <= columns <= 2048 else max(columns, 4096)
    warps = entries // (1024 if hardware.is_amd() else 512)
    stages = 3 if columns <= 4096 and not hardware.is_amd() else 1
    return NormTile(entries // columns, columns, warps, stages, 4 if entries == 2048 else 2)


@functools.cache
def rope_tile(heads: int, width: int, rotated: int) -> tuple[int, int, int]:
    """Choose how many pairs of channels, unrotated channels and heads to take at once."""
    group = min(_power_of_two(heads), max(2048 // _power_of_two(width), 1))
    return _power_of_two(rotated // 2), _power_of_two(width - rotated), group
