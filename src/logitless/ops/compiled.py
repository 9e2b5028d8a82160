"""The engine as two opaque operators, for torch.compile.

The labels decide how many tokens are kept, so that choice and the chunk loop stay inside the operators, whose
results have fixed shapes. Eager calls do not come here: an operator's dispatch costs five times a `Function`'s.
"""

from typing import Any

import torch
from torch import Tensor

from logitless.kernels.rows import Stats
from logitless.ops.autograd import is_differentiable
from logitless.ops.engine import Engine, optional_stats, running_on
from logitless.ops.job import Job, Needs, Operands, Weighting
from logitless.ops.objective import OUTPUTS
from logitless.ops.products import widened
from logitless.ops.targets import Targets

# Both read the labels on the host, which a CUDA graph cannot record.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_ARGUMENTS = (
    "Tensor?[] operands, Tensor labels, Tensor?[] weighting, int ignore_index, bool[] needs, "
    "str route, ScalarType dtype, SymInt vocab, float scale, float? cap, str reduction, float label_smoothing, "
    "float z_loss, str outputs, SymInt? scratch_bytes"
)


class _Call:
    """The operators' common arguments, put back together."""

    def __init__(self, operands: list[Any], labels: Tensor, weighting: list[Any], *plain: Any) -> None:
        self.operands, self.labels, self.weighting = Operands(*operands), labels, Weighting(*weighting)
        self.ignore_index, needs, *fields, outputs, scratch_bytes = plain
        self.needs = Needs(*needs)
        self.job = Job(*fields, tuple(outputs.split()), scratch_bytes)  # type: ignore[call-arg]
        # Only a scalar loss's gradients are computed early: a graph cannot ask which upstream gradients are absent.
        self.is_early = self.job.reduction != "none" and self.operands.weight is not None

    def engine(self) -> Engine:
        kept = Targets(self.labels, self.ignore_index).keep(self.job.vocab, self.operands.hidden.device)
        return Engine(self.job, self.operands, kept, self.weighting)

    def wanted(self) -> dict[str, Tensor]:
        return {name: getattr(self.operands, name) for name in Needs._fields if getattr(self.needs, name)}

    def new_stats(self) -> Stats:
        hidden = self.operands.hidden
        return Stats.allocate(self.labels.numel(), optional_stats(self.job), widened(self.job.dtype), hidden.device)


def _scale_shape(name: str, operand: Tensor) -> tuple[int, ...]:
    return (*operand.shape[:-1], 1) if name in ("hidden", "down") else ()


@torch.library.custom_op("logitless::project", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]", tags=_TAGS)
def _project(*arguments: Any) -> list[Tensor]:
    """The value, the outputs, then each early gradient and its scale, or else the statistics."""
    call = _Call(*arguments)
    with running_on(call.operands.hidden.device):
        engine = call.engine()
        result = engine.forward(call.needs if call.is_early else Needs())
    saved = []
    if call.is_early:
        for name, operand in call.wanted().items():
            values, scale = result.pending[name]
            scale = result.value.new_ones(()) if scale is None else scale
            shape = _scale_shape(name, operand)
            saved += [values.view(operand.shape), scale.view(shape) if scale.dim() else scale.expand(shape).clone()]
    else:
        saved = [engine.kept.spread(vector).view(-1).clone() for vector in result.stats if vector is not None]
    return [result.value, *result.outputs, *saved]


@_project.register_fake
def _(*arguments: Any) -> list[Tensor]:
    call = _Call(*arguments)
    hidden, dtype, tokens = call.operands.hidden, widened(call.job.dtype), call.labels.shape
    results = [hidden.new_empty(tokens if call.job.reduction == "none" else (), dtype=dtype)]
    results += [hidden.new_empty(tokens, dtype=OUTPUTS[name].dtype or dtype) for name in call.job.outputs]
    if not call.is_early:
        return results + [vector for vector in call.new_stats() if vector is not None]
    for name, operand in call.wanted().items():
        results += [operand.new_empty(operand.shape), hidden.new_empty(_scale_shape(name, operand), dtype=dtype)]
    return results


@torch.library.custom_op(
    "logitless::recompute",
    mutates_args=(),
    schema=f"(Tensor[] upstreams, Tensor[] stats, {_ARGUMENTS}) -> Tensor[]",
    tags=_TAGS,
)
def _recompute(upstreams: list[Tensor], saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    call = _Call(*arguments)
    with running_on(call.operands.hidden.device):
        engine, vectors = call.engine(), iter(saved)
        stats = Stats._make(None if field is None else engine.kept.take(next(vectors)) for field in call.new_stats())
        names = [name for name in call.job.outputs if is_differentiable(call.job, name)]
        found = engine.recompute(stats, upstreams[0], dict(zip(names, upstreams[1:], strict=True)), call.needs)
    return [found[name].view(operand.shape) for name, operand in call.wanted().items()]


@_recompute.register_fake
def _(upstreams: list[Tensor], saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in _Call(*arguments).wanted().values()]


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, plain: tuple[Any, ...], link: Tensor | None, *tensors: Any) -> tuple[Any, ...]:
        value, *rest = _project(list(tensors[:5]), tensors[5], list(tensors[6:]), *plain)
        outputs, saved = rest[: len(job.outputs)], rest[len(job.outputs) :]
        ctx.job, ctx.plain, ctx.is_early = job, plain, job.reduction != "none" and tensors[1] is not None
        ctx.save_for_backward(*(() if ctx.is_early else tensors), *saved)
        return value, value.clone() if link is None else link.clone(), *outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _link: Tensor, *others: Tensor) -> tuple[Any, ...]:
        saved, job, needs = ctx.saved_tensors, ctx.job, ctx.plain[1]
        if ctx.is_early:
            found = [
                (saved[at] * (saved[at + 1] * upstream)[None]).to(saved[at].dtype) for at in range(0, len(saved), 2)
            ]
            found = [gradient.view(saved[2 * at].shape) for at, gradient in enumerate(found)]
        else:
            scores = [other for name, other in zip(job.outputs, others, strict=True) if is_differentiable(job, name)]
            found = _recompute(
                [upstream, *scores], list(saved[9:]), list(saved[:5]), saved[5], list(saved[6:9]), *ctx.plain
            )
        gradients = [found[sum(needs[:at])] if need else None for at, need in enumerate(needs)]
        return None, None, None, *gradients, None, None, None, None


def project_traced(
    job: Job, targets: Targets, weighting: Weighting, needs: Needs, link: Tensor | None, operands: Operands
) -> tuple[Any, ...]:
    """What `Projection.apply` returns."""
    class_weight, token_weight, divisor = weighting
    if divisor is not None and not isinstance(divisor, Tensor):
        divisor = operands.hidden.new_full((), divisor, dtype=widened(job.dtype))
    plain = (
        targets.ignore_index, list(needs), job.route, job.dtype, job.vocab, job.scale, job.cap, job.reduction,
        job.label_smoothing, job.z_loss, " ".join(job.outputs), job.scratch_bytes,
    )  # fmt: skip
    value, linked, *outputs = _Traced.apply(
        job, plain, link, *operands, targets.labels, class_weight, token_weight, divisor
    )
    named = zip(job.outputs, outputs, strict=True)
    outputs = [output if is_differentiable(job, name) else output.detach() for name, output in named]
    return value, None if link is None else linked, *outputs
