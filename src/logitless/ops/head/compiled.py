"""The head's passes as two opaque operators, for torch.compile.

The labels decide how many tokens are valid, so that choice and the chunk loop stay inside the operators, whose
results have fixed shapes. Eager calls do not come here: an operator's dispatch costs five times a `Function`'s.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitless.ops.head.autograd import is_differentiable
from logitless.ops.head.labels import Targets
from logitless.ops.head.objective import OUTPUTS
from logitless.ops.head.passes import HeadPasses, passes_for, running_on
from logitless.ops.head.types import Constants, Job, Needs, Operands
from logitless.ops.matmul import at_least_fp32

# Both read the labels on the host, which a CUDA graph cannot record.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_JOB_FIELDS = {
    "route": "str",
    "dtype": "ScalarType",
    "vocab": "SymInt",
    "scale": "float",
    "cap": "float?",
    "reduction": "str",
    "label_smoothing": "float",
    "z_loss": "float",
    "scratch_bytes": "SymInt?",
    "beta": "float?",
    "teacher_dtype": "ScalarType",
    "teacher_scale": "float",
    "teacher_cap": "float?",
    "fp8": "bool",
}
_ARGUMENTS = "Tensor?[] operands, Tensor labels, Tensor?[] constants, int ignore_index, bool[] needs, str outputs, " + (
    ", ".join(f"{kind} {name}" for name, kind in _JOB_FIELDS.items())
)
_OPERANDS, _DIVISOR = len(Operands._fields), Constants._fields.index("divisor")
_TENSORS = _OPERANDS + 1 + len(Constants._fields)


def _is_early(job: Job, operands: Operands) -> bool:
    """Only a scalar loss's gradients are computed early: a graph cannot ask which upstream gradients are absent."""
    return job.reduction != "none" and operands.weight is not None


class _Call:
    """The operators' common arguments, put back together."""

    def __init__(self, operands: list[Any], labels: Tensor, constants: list[Any], *plain: Any) -> None:
        self.operands, self.labels, self.constants = Operands(*operands), labels, Constants(*constants)
        self.ignore_index, needs, outputs, *fields = plain
        self.needs = Needs(*needs)
        self.job = Job(**dict(zip(_JOB_FIELDS, fields, strict=True)), outputs=tuple(outputs.split()))
        self.is_early = _is_early(self.job, self.operands)

    def passes(self) -> HeadPasses:
        valid = Targets(self.labels, self.ignore_index).valid_tokens(self.job.vocab, self.operands.hidden.device)
        return passes_for(self.job)(self.job, self.operands, valid, self.constants)

    def wanted(self) -> dict[str, Tensor]:
        return {name: getattr(self.operands, name) for name in Needs._fields if getattr(self.needs, name)}

    def new_stats(self) -> Any:
        return passes_for(self.job).new_stats(self.job, self.labels.numel(), self.operands.hidden.device)


def _scale_shape(name: str, operand: Tensor) -> tuple[int, ...]:
    """Give the shape of a gradient's scales: one for each token, or for each of a weight's columns."""
    return (*operand.shape[:-1], 1) if name in ("hidden", "xa") else tuple(operand.shape[1:])


@torch.library.custom_op("logitless::project", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]", tags=_TAGS)
def _project(*arguments: Any) -> list[Tensor]:
    """Return the loss, the outputs, then each early gradient and its scale, or else the statistics."""
    call = _Call(*arguments)
    with running_on(call.operands.hidden.device):
        passes = call.passes()
        result = passes.forward(call.needs if call.is_early else Needs(), later=Needs())
    saved = []
    if call.is_early:
        for name, operand in call.wanted().items():
            values, scale = result.pending[name]
            scale = result.value.new_ones(()) if scale is None else scale
            shape = _scale_shape(name, operand)
            saved += [values.view(operand.shape), scale.view(shape) if scale.dim() else scale.expand(shape).clone()]
    else:
        saved = [passes.valid.spread(vector).view(-1).clone() for vector in result.stats if vector is not None]
    return [result.value, *result.outputs, *saved]


@_project.register_fake
def _(*arguments: Any) -> list[Tensor]:
    call = _Call(*arguments)
    hidden, dtype, tokens = call.operands.hidden, at_least_fp32(call.job.dtype), call.labels.shape
    results = [hidden.new_empty(tokens if call.job.reduction == "none" else (), dtype=dtype)]
    for name in call.job.outputs:
        shape = tokens if name != "selected" or call.constants.ids is None else call.constants.ids.shape
        results.append(hidden.new_empty(shape, dtype=OUTPUTS[name].dtype or dtype))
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
        passes, vectors, blank = call.passes(), iter(saved), call.new_stats()
        stats = blank._make(
            None if field is None else passes.valid.take(next(vectors).view(call.labels.shape)) for field in blank
        )
        names = [name for name in call.job.outputs if is_differentiable(call.job, name)]
        found = passes.recompute(stats, upstreams[0], dict(zip(names, upstreams[1:], strict=True)), call.needs)
    return [found[name].view(operand.shape) for name, operand in call.wanted().items()]


@_recompute.register_fake
def _(upstreams: list[Tensor], saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in _Call(*arguments).wanted().values()]


def _unpack(tensors: Sequence[Any]) -> tuple[list[Any], Tensor, list[Any]]:
    """Split `tensors` into the operands, the labels and the constants."""
    return list(tensors[:_OPERANDS]), tensors[_OPERANDS], list(tensors[_OPERANDS + 1 : _TENSORS])


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: Job, plain: tuple[Any, ...], placeholder: Tensor | None, *tensors: Any
    ) -> tuple[Any, ...]:
        value, *rest = _project(*_unpack(tensors), *plain)
        outputs, saved = rest[: len(job.outputs)], rest[len(job.outputs) :]
        ctx.job, ctx.plain, ctx.is_early = job, plain, _is_early(job, Operands(*tensors[:_OPERANDS]))
        ctx.save_for_backward(*(() if ctx.is_early else tensors), *saved)
        return value, value.clone() if placeholder is None else placeholder.clone(), *outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _placeholder: Tensor, *others: Tensor) -> tuple[Any, ...]:
        saved, job, (_, needs, *_) = ctx.saved_tensors, ctx.job, ctx.plain
        if ctx.is_early:
            pairs = zip(saved[::2], saved[1::2], strict=True)
            found = [(values.to(scale.dtype) * (scale * upstream)).to(values.dtype) for values, scale in pairs]
        else:
            scores = [other for name, other in zip(job.outputs, others, strict=True) if is_differentiable(job, name)]
            found = _recompute([upstream, *scores], list(saved[_TENSORS:]), *_unpack(saved), *ctx.plain)
        gradients = [found[sum(needs[:at])] if need else None for at, need in enumerate(needs)]
        return None, None, None, *gradients, *[None] * (_TENSORS - _OPERANDS)


def project_traced(
    job: Job, targets: Targets, constants: Constants, needs: Needs, placeholder: Tensor | None, operands: Operands
) -> tuple[Any, ...]:
    """Return what `FusedHead.apply` does, through operators that torch.compile can trace."""
    tensors = [x.detach() if isinstance(x, Tensor) else x for x in constants]
    if isinstance(divisor := constants.divisor, (int, float)):
        tensors[_DIVISOR] = operands.hidden.new_full((), divisor, dtype=at_least_fp32(job.dtype))
    plain = (targets.ignore_index, list(needs), " ".join(job.outputs), *[getattr(job, name) for name in _JOB_FIELDS])
    value, placeholder_copy, *outputs = _Traced.apply(job, plain, placeholder, *operands, targets.labels, *tensors)
    named = zip(job.outputs, outputs, strict=True)
    outputs = [output if is_differentiable(job, name) else output.detach() for name, output in named]
    return value, None if placeholder is None else placeholder_copy, *outputs
