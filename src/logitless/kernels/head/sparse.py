"""`out += sparse @ dense`, for a sparse matrix with a few entries a row. Each entry reads one row of `dense`.

One program adds up all of a row's entries in fp32, in a fixed order, and rounds once. There are no atomics.
"""

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import hardware

ENTRIES, COLUMNS = tl.constexpr(8), tl.constexpr(1024)


@triton.jit
def _add_row(out_ptr, dense_ptr, index_ptr, value_ptr, first, last, height, width):
    """Entries `first` to `last` name rows of dense. One that names row `height` is empty."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.load(out_ptr + columns, columns < width, 0.0).to(tl.float32)
    for start in range(first, last, ENTRIES):
        at = start + tl.arange(0, ENTRIES)
        rows = tl.load(index_ptr + at, at < last, height).to(tl.int64)
        values = tl.load(value_ptr + at, rows < height, 0.0)
        inside = (rows < height)[:, None] & (columns < width)[None, :]
        picked = tl.load(dense_ptr + rows[:, None] * width + columns[None, :], inside, 0.0)
        total += tl.sum(picked.to(tl.float32) * values[:, None], 0)
    tl.store(out_ptr + columns, total, columns < width)


@triton.jit(do_not_specialize=["height"])
def _add_listed(out_ptr, dense_ptr, index_ptr, value_ptr, slots, height, width):
    row = tl.program_id(0).to(tl.int64)
    _add_row(out_ptr + row * width, dense_ptr, index_ptr, value_ptr, row * slots, (row + 1) * slots, height, width)


def add_listed(out: Tensor, dense: Tensor, index: Tensor, values: Tensor) -> None:
    """`index` and `values` have a row for each of out's. An index of `len(dense)` marks an empty place."""
    across = triton.cdiv(dense.shape[1], COLUMNS.value)
    _add_listed[(len(out), across)](out, dense, index, values, index.shape[1], *dense.shape)


@triton.jit(do_not_specialize=["first_row", "last_row", "height"])
def _add_sorted(out_ptr, dense_ptr, row_ptr, start_ptr, index_ptr, value_ptr, first_row, last_row, height, width):
    # Most rows have no entry, so the programs share out the entries, and a row's first one stands for the row.
    begin = tl.load(start_ptr + first_row) + tl.program_id(0)
    for entry in range(begin, tl.load(start_ptr + last_row), tl.num_programs(0)):
        row = tl.load(row_ptr + entry).to(tl.int64)
        if tl.load(start_ptr + row) == entry:
            out_row = out_ptr + (row - first_row) * width
            _add_row(out_row, dense_ptr, index_ptr, value_ptr, entry, tl.load(start_ptr + row + 1), height, width)


def add_sorted(
    out: Tensor, first_row: int, dense: Tensor, rows: Tensor, starts: Tensor, index: Tensor, values: Tensor
) -> None:
    """The entries are sorted by `rows`, and row r's begin at `starts[r]`. `out` holds the rows from `first_row` on."""
    programs, across = 4 * hardware.multiprocessors(out.device), triton.cdiv(dense.shape[1], COLUMNS.value)
    last_row = first_row + len(out)
    _add_sorted[(programs, across)](out, dense, rows, starts, index, values, first_row, last_row, *dense.shape)
