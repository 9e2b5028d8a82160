"""The general and the torch route: the library's matmul, then a row-wise softmax."""

from dataclasses import dataclass

import torch
from torch import Tensor

from logitless.kernels.head.types import GradCoefficients
from logitless.ops.head.routes import torch_rows
from logitless.ops.head.routes.route import RowFunction, Tile, padded, padded_rows
from logitless.ops.matmul import multiply_terms, spans


@dataclass(frozen=True)
class RowwiseRoute:
    softmax_rows: RowFunction
    dtype: torch.dtype
    in_torch: bool

    @property
    def logits_dtype(self) -> torch.dtype:
        # Logits rounded to bf16 would cost 1e-2 in the gradients. fp16 has three more bits, which is enough.
        return torch.float32 if self.dtype == torch.bfloat16 else self.dtype

    def run(self, tile: Tile, *, compute_stats: bool, coeffs: GradCoefficients | None, block: Tensor | None) -> None:
        rows, columns = len(tile.target), len(tile.terms[0][1])
        if block is not None and self.logits_dtype == self.dtype:
            buffer = block
        else:
            height = self._buffer_rows(rows, block is not None)
            buffer = padded_rows(tile.target, height, columns, self.logits_dtype)
        for part in spans(rows, len(buffer)):
            logits = buffer[: part.stop - part.start]
            multiply_terms(logits, tile.terms, part)
            self.softmax_rows(
                logits,
                tile.target[part],
                tile.epilogue,
                tile.stats.rows(part),
                compute_stats=compute_stats,
                coeffs=None if coeffs is None else coeffs.rows(part),
                out=None if block is None else block[part],
            )

    def _buffer_rows(self, rows: int, block: bool) -> int:
        """Beside a block, fp32 logits come a quarter at a time, so that most of the scratch goes to the block."""
        if not block:
            return rows
        return 0 if self.logits_dtype == self.dtype else max(-(-rows // 4), min(rows, 256))

    def scratch_bytes(self, rows: int, columns: int, *, stats: int, block: bool) -> int:
        height = self._buffer_rows(rows, block)
        temporaries = torch_rows.scratch_bytes(height or rows, columns, self.dtype) if self.in_torch else 0
        return height * padded(columns) * self.logits_dtype.itemsize + temporaries
