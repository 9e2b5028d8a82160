"""The one entry to the fused head. Every loss, and the patched model, is a thin layer over `project`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.ops.backend import autocast_dtype
from logitless.ops.head import checks
from logitless.ops.head.autograd import FusedHead
from logitless.ops.head.compiled import project_traced
from logitless.ops.head.labels import SpeculationFailed, Targets
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.routes import Choice, choose_fp8, choose_route, option_against_fp8
from logitless.ops.head.types import Constants, Head, Job, Needs, Operands, Teacher
from logitless.ops.matmul import at_least_fp32


class Result(NamedTuple):
    value: Tensor
    placeholder: Tensor | None
    outputs: dict[str, Tensor]
    route: Choice


def project(
    head: Head,
    targets: Targets,
    options: LossOptions,
    *,
    divisor: Tensor | float | None = None,
    outputs: Sequence[str] = (),
    ids: Tensor | None = None,
    teacher: Teacher | None = None,
    uniform_upstream: bool = False,
    placeholder: Tensor | None = None,
    scratch_bytes: int | None = None,
    fp8: bool = False,
    lean: bool = False,
) -> Result:
    """Compute the cross-entropy of `head`'s logits, and per-token `outputs` (see `objective.OUTPUTS`), 0 where ignored.

    `divisor` replaces the mean's. `ids` [..., K], which the caller has checked, adds their logits as "selected".
    With a `teacher` the value is a divergence, and `targets` only say which tokens count.
    `fp8` asks for FP8 in the backward matmuls, and the result's `route` says whether it could be used.
    `lean` says that nothing else in the step can reuse the scratch's memory, so that less of it is worth a little time.

    `placeholder` comes back as a copy from the loss's own autograd node, so that FSDP's and ZeRO's backward hooks on
    that copy have gathered the weight by the time the node's backward pass runs.
    """
    checks.check_head(head, targets.labels)
    checks.check_options(head, options, outputs, scratch_bytes)
    other = head if teacher is None else teacher.head
    if teacher is not None:
        checks.check_teacher(teacher, head, targets.labels, options, outputs)
    dtype = _matmul_dtype(head)
    route = choose_route(
        head.hidden.device,
        dtype,
        None if head.weight is None else head.hidden.shape[-1],
        lora=head.lora is not None,
        capped_smoothing=head.softcap is not None and options.label_smoothing > 0,
        divergence=teacher is not None,
    )
    operands = Operands(head.hidden, head.weight, _fp32_bias(head, dtype), *(head.lora or (None, None)))
    needs = Needs(*(x is not None and x.requires_grad and torch.is_grad_enabled() for x in operands))
    if fp8 and any(needs):
        # FP8 is for gradients that the forward pass computes. See `_early_needs` in autograd.py, and compiled.py.
        is_foreseen = uniform_upstream and ids is None and not torch.compiler.is_compiling()
        route = choose_fp8(route, head, option_against_fp8(head, options, scratch_bytes, is_foreseen))
    job = Job(
        route.name,
        dtype,
        head.vocab,
        *_scale_and_cap(head),
        options.reduction,
        float(options.label_smoothing),
        float(options.z_loss),
        scratch_bytes,
        None if teacher is None else float(teacher.beta),
        _matmul_dtype(other),
        *_scale_and_cap(other),
        outputs=(*dict.fromkeys(outputs), *(() if ids is None else ("selected",))),
        fp8=route.fp8,
        lean=lean,
        uniform=uniform_upstream,
        shard=head.shard,
    )
    theirs = () if teacher is None else (other.hidden.detach(), other.weight, _fp32_bias(other, dtype))
    constants = Constants(options.class_weight, options.token_weight, divisor, ids, *theirs)
    run = _project_eagerly
    if torch.compiler.is_compiling():
        # A process group cannot be an operator's argument, so a sharded head breaks the graph.
        run = project_traced if head.shard is None else torch.compiler.disable(run)
    value, placeholder_copy, *scores = run(job, targets, constants, needs, placeholder, operands)
    return Result(value, placeholder_copy, dict(zip(job.outputs, scores, strict=True)), route)


def _project_eagerly(
    job: Job, targets: Targets, constants: Constants, needs: Needs, placeholder: Tensor | None, operands: Operands
) -> tuple[Any, ...]:
    device = operands.hidden.device
    if _can_speculate(job, constants) and targets.labels.numel() and targets.is_under_way():
        with suppress(SpeculationFailed):
            return FusedHead.apply(job, targets.speculate(job.vocab, device), constants, needs, placeholder, *operands)
    return FusedHead.apply(job, targets.valid_tokens(job.vocab, device), constants, needs, placeholder, *operands)


def _can_speculate(job: Job, constants: Constants) -> bool:
    """Nothing before the first matmul may index by a label, talk to other ranks, or fail for too many tokens."""
    return job.route == "hopper" and constants.class_weight is None and job.shard is None and job.scratch_bytes is None


def _scale_and_cap(head: Head) -> tuple[float, float | None]:
    return head.scale / head.temperature, None if head.softcap is None else head.softcap / head.temperature


def _fp32_bias(head: Head, dtype: torch.dtype) -> Tensor | None:
    """Upcast the bias outside the node, so that its gradient is rounded once, after the upstream one is applied."""
    return None if head.bias is None else head.bias.to(at_least_fp32(dtype)).contiguous()


def _matmul_dtype(head: Head) -> torch.dtype:
    hidden, weight, autocast = head.hidden, head.weight, autocast_dtype(head.hidden.device)
    if weight is None:
        return hidden.dtype
    if autocast is not None and torch.float64 not in (hidden.dtype, weight.dtype):
        return autocast
    if hidden.dtype != weight.dtype:
        raise TypeError(f"hidden is {hidden.dtype} but weight is {weight.dtype}: cast one, or call under autocast")
    return hidden.dtype
