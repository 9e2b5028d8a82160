"""`kernels.softmax_rows` in plain torch, a few rows at a time so that the temporaries stay small."""

import torch
from torch import Tensor

from logitless.kernels.head.types import Epilogue, Pull, Stats
from logitless.ops.matmul import spans, widened

TEMPORARIES = 5


def softmax_rows(
    logits: Tensor,
    target: Tensor,
    tail: Epilogue,
    stats: Stats,
    *,
    measure: bool,
    pull: Pull | None = None,
    out: Tensor | None = None,
    index: Tensor | None = None,
) -> None:
    for part in parts(len(target), logits.shape[1]):
        place = part if index is None else index[part]
        z = apply_tail(logits[place].to(stats.shift.dtype, copy=True), tail)
        own, part_stats = _Own(target[part], z.shape[1]), stats.rows(part)
        if measure:
            _find_shift(z, own, tail, part_stats)
        e = (z - part_stats.shift[:, None]).exp_()
        own.write(e, 0.0)
        if measure:
            _add_up(z, e, part_stats)
        if pull is not None and out is not None:
            out[place] = _gradient(z, e, own, tail, part_stats, pull.rows(part)).to(out.dtype)


def parts(rows: int, columns: int) -> list[slice]:
    return spans(rows, _step(rows, columns))


def _step(rows: int, columns: int) -> int:
    entries = min(max(rows * columns // 16, 2**14), 2**24)
    return max(1, min(rows, entries // columns))


def scratch_bytes(rows: int, columns: int, dtype: torch.dtype) -> int:
    return TEMPORARIES * _step(rows, columns) * columns * widened(dtype).itemsize


class _Own:
    """Each row's target entry, where the target is among the columns."""

    def __init__(self, target: Tensor, width: int) -> None:
        self.is_here = (target >= 0) & (target < width)
        self.column = target.clamp(0, width - 1)[:, None]

    def read(self, matrix: Tensor, absent: Tensor | float) -> Tensor:
        return torch.where(self.is_here, matrix.gather(1, self.column)[:, 0], absent)

    def write(self, matrix: Tensor, value: Tensor | float) -> None:
        value = torch.where(self.is_here, value, matrix.gather(1, self.column)[:, 0])
        matrix.scatter_(1, self.column, value[:, None])


def apply_tail(z: Tensor, tail: Epilogue) -> Tensor:
    if tail.bias is not None:
        z += tail.bias
    if tail.cap is not None:
        return z.mul_(tail.scale / tail.cap).tanh_().mul_(tail.cap)
    return z if tail.scale == 1 else z.mul_(tail.scale)


def _find_shift(z: Tensor, own: _Own, tail: Epilogue, stats: Stats) -> None:
    stats.shift.copy_(z.amax(1).clamp_(min=torch.finfo(z.dtype).min))
    stats.target_logit.copy_(own.read(z, -torch.inf))
    if stats.logit_sum is not None:
        stats.logit_sum.copy_((z if tail.class_weight is None else z * tail.class_weight).sum(1))
    if stats.top is not None and stats.top_id is not None:
        stats.top.copy_(stats.shift)
        stats.top_id.copy_(z.argmax(1))


def _add_up(z: Tensor, e: Tensor, stats: Stats) -> None:
    stats.rest.copy_(e.sum(1))
    if stats.moment is not None:
        stats.moment.copy_(_lowered(z, stats).mul_(e).sum(1))
    if stats.square is not None:
        stats.square.copy_(e.square().sum(1))


def _lowered(z: Tensor, stats: Stats) -> Tensor:
    """`z - shift`, with a floor where its exponential is 0 anyway, so that a masked logit gives no 0 * -inf."""
    return (z - stats.shift[:, None]).clamp_(min=-1000)


def _gradient(z: Tensor, e: Tensor, own: _Own, tail: Epilogue, stats: Stats, pull: Pull) -> Tensor:
    own_e = (stats.target_logit - stats.shift).exp()
    total = stats.rest + own_e
    soft = torch.zeros_like(total) if pull.soft is None else pull.soft
    if pull.growth is not None:
        soft = soft + pull.growth * (stats.shift + total.log())
    weight, own_weight = (pull.hard + soft)[:, None], soft
    if pull.tilt is not None:
        tilted = _lowered(z, stats).sub_(total.log()[:, None]).mul_(pull.tilt[:, None])
        own_weight = soft + own.read(tilted, 0.0)
        weight = tilted.add_(weight)
    dz = e.mul_(weight.div_(total[:, None]))
    own.write(dz, (own_e * own_weight - stats.rest * pull.hard) / total)
    if pull.flat is not None:
        dz -= pull.flat[:, None] if tail.class_weight is None else pull.flat[:, None] * tail.class_weight
    return times_slope(dz, z, tail)


def times_slope(dz: Tensor, z: Tensor, tail: Epilogue) -> Tensor:
    """From the gradient of the logits to that of the product. It overwrites both."""
    if tail.cap is not None:
        dz *= z.div_(tail.cap).square_().neg_().add_(1)
    return dz if tail.scale == 1 else dz.mul_(tail.scale)
