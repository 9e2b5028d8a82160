"""`kernels.head.softmax` in plain torch, a few rows at a time so that the temporaries stay small."""

import torch
from torch import Tensor

from logitless.kernels.head.types import Epilogue, GradCoefficients, Stats
from logitless.ops.matmul import at_least_fp32, spans

TEMPORARIES = 5


def softmax_rows(
    logits: Tensor,
    target: Tensor,
    epilogue: Epilogue,
    stats: Stats,
    *,
    compute_stats: bool,
    coeffs: GradCoefficients | None = None,
    out: Tensor | None = None,
    index: Tensor | None = None,
) -> None:
    for part in parts(len(target), logits.shape[1]):
        place = part if index is None else index[part]
        z = apply_epilogue(logits[place].to(stats.shift.dtype, copy=True), epilogue)
        at_target, part_stats = _TargetColumn(target[part], z.shape[1]), stats.rows(part)
        if compute_stats:
            _find_shift(z, at_target, epilogue, part_stats)
        e = (z - part_stats.shift[:, None]).exp_()
        at_target.write(e, 0.0)
        if compute_stats:
            _fill_sums(z, e, part_stats)
        if coeffs is not None and out is not None:
            out[place] = _gradient(z, e, at_target, epilogue, part_stats, coeffs.rows(part)).to(out.dtype)


def parts(rows: int, columns: int) -> list[slice]:
    return spans(rows, _step(rows, columns))


def _step(rows: int, columns: int) -> int:
    entries = min(max(rows * columns // 16, 2**14), 2**24)
    return max(1, min(rows, entries // columns))


def scratch_bytes(rows: int, columns: int, dtype: torch.dtype) -> int:
    return TEMPORARIES * _step(rows, columns) * columns * at_least_fp32(dtype).itemsize


class _TargetColumn:
    """Reads and writes each row's target entry, where the target is among the columns."""

    def __init__(self, target: Tensor, width: int) -> None:
        self.is_here = (target >= 0) & (target < width)
        self.column = target.clamp(0, width - 1)[:, None]

    def read(self, matrix: Tensor, absent: Tensor | float) -> Tensor:
        return torch.where(self.is_here, matrix.gather(1, self.column)[:, 0], absent)

    def write(self, matrix: Tensor, value: Tensor | float) -> None:
        value = torch.where(self.is_here, value, matrix.gather(1, self.column)[:, 0])
        matrix.scatter_(1, self.column, value[:, None])


def apply_epilogue(z: Tensor, epilogue: Epilogue) -> Tensor:
    if epilogue.bias is not None:
        z += epilogue.bias
    if epilogue.cap is not None:
        return z.mul_(epilogue.scale / epilogue.cap).tanh_().mul_(epilogue.cap)
    return z if epilogue.scale == 1 else z.mul_(epilogue.scale)


def _find_shift(z: Tensor, at_target: _TargetColumn, epilogue: Epilogue, stats: Stats) -> None:
    stats.shift.copy_(z.amax(1).clamp_(min=torch.finfo(z.dtype).min))
    stats.target_logit.copy_(at_target.read(z, -torch.inf))
    if stats.logit_sum is not None:
        stats.logit_sum.copy_((z if epilogue.class_weight is None else z * epilogue.class_weight).sum(1))
    if stats.top is not None and stats.top_id is not None:
        stats.top.copy_(stats.shift)
        stats.top_id.copy_(z.argmax(1))


def _fill_sums(z: Tensor, e: Tensor, stats: Stats) -> None:
    stats.rest.copy_(e.sum(1))
    if stats.moment is not None:
        stats.moment.copy_(_shifted(z, stats).mul_(e).sum(1))
    if stats.square is not None:
        stats.square.copy_(e.square().sum(1))


def _shifted(z: Tensor, stats: Stats) -> Tensor:
    """Return `z - shift`, with a floor where its exponential is 0 anyway, so a masked logit gives no 0 * -inf."""
    return (z - stats.shift[:, None]).clamp_(min=-1000)


def _gradient(
    z: Tensor, e: Tensor, at_target: _TargetColumn, epilogue: Epilogue, stats: Stats, coeffs: GradCoefficients
) -> Tensor:
    target_e = (stats.target_logit - stats.shift).exp()
    total = stats.rest + target_e
    soft = torch.zeros_like(total) if coeffs.soft is None else coeffs.soft
    if coeffs.z_loss is not None:
        soft = soft + coeffs.z_loss * (stats.shift + total.log())
    weight, target_weight = (coeffs.hard + soft)[:, None], soft
    if coeffs.entropy is not None:
        entropy_term = _shifted(z, stats).sub_(total.log()[:, None]).mul_(coeffs.entropy[:, None])
        target_weight = soft + at_target.read(entropy_term, 0.0)
        weight = entropy_term.add_(weight)
    dz = e.mul_(weight.div_(total[:, None]))
    at_target.write(dz, (target_e * target_weight - stats.rest * coeffs.hard) / total)
    if coeffs.flat is not None:
        dz -= coeffs.flat[:, None] if epilogue.class_weight is None else coeffs.flat[:, None] * epilogue.class_weight
    return times_slope(dz, z, epilogue)


def times_slope(dz: Tensor, z: Tensor, epilogue: Epilogue) -> Tensor:
    """Backpropagate `dz` through the scale and the soft-cap. It overwrites `dz` and `z`."""
    if epilogue.cap is not None:
        dz *= z.div_(epilogue.cap).square_().neg_().add_(1)
    return dz if epilogue.scale == 1 else dz.mul_(epilogue.scale)
