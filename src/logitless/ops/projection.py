"""The engine's entry. Every loss, and the patched head, is a thin layer over `project`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.ops import checks
from logitless.ops.autograd import Projection
from logitless.ops.compiled import project_traced
from logitless.ops.head import Head
from logitless.ops.job import Job, Needs, Operands, Weighting
from logitless.ops.objective import LossOptions
from logitless.ops.products import widened
from logitless.ops.routes import Choice, choose_route
from logitless.ops.targets import Targets


class Result(NamedTuple):
    value: Tensor
    link: Tensor | None
    outputs: dict[str, Tensor]
    route: Choice


def project(
    head: Head,
    targets: Targets,
    options: LossOptions,
    *,
    divisor: Tensor | float | None = None,
    outputs: Sequence[str] = (),
    link: Tensor | None = None,
    scratch_bytes: int | None = None,
) -> Result:
    """The cross-entropy of `head`'s logits, and per-token `outputs` (see `objective.OUTPUTS`), 0 where ignored.

    `divisor` replaces the mean's. `link` comes back as a copy from the loss's own autograd node: a sharding
    engine that hooks the copy has gathered the weight by the time that node's backward pass runs.
    """
    checks.check_head(head, targets.labels)
    checks.check_options(head, options, outputs, scratch_bytes)
    dtype = _product_dtype(head)
    route = choose_route(
        head.hidden.device,
        dtype,
        None if head.weight is None else head.hidden.shape[-1],
        low_rank=head.low_rank is not None,
        capped_smoothing=head.softcap is not None and options.label_smoothing > 0,
    )
    job = Job(
        route=route.name,
        dtype=dtype,
        vocab=head.vocab,
        scale=head.scale / head.temperature,
        cap=None if head.softcap is None else head.softcap / head.temperature,
        reduction=options.reduction,
        label_smoothing=float(options.label_smoothing),
        z_loss=float(options.z_loss),
        outputs=tuple(dict.fromkeys(outputs)),
        scratch_bytes=scratch_bytes,
        shard=head.shard,
    )
    # Widened here, the bias's gradient is rounded once, by autograd, after the upstream gradient is applied.
    bias = None if head.bias is None else head.bias.to(widened(dtype))
    operands = Operands(head.hidden, head.weight, bias, *(head.low_rank or (None, None)))
    needs = Needs(*(x is not None and x.requires_grad and torch.is_grad_enabled() for x in operands))
    weighting = Weighting(options.class_weight, options.token_weight, divisor)
    run = _project_eagerly
    if torch.compiler.is_compiling():
        # A process group cannot be an operator's argument, so a sharded head breaks the graph.
        run = project_traced if head.shard is None else torch.compiler.disable(run)
    value, linked, *scores = run(job, targets, weighting, needs, link, operands)
    return Result(value, linked, dict(zip(job.outputs, scores, strict=True)), route)


def _project_eagerly(
    job: Job, targets: Targets, weighting: Weighting, needs: Needs, link: Tensor | None, operands: Operands
) -> tuple[Any, ...]:
    kept = targets.keep(job.vocab, operands.hidden.device)
    return Projection.apply(job, kept, weighting, needs, link, *operands)


def _product_dtype(head: Head) -> torch.dtype:
    hidden, weight, device = head.hidden, head.weight, head.hidden.device.type
    if weight is None:
        return hidden.dtype
    if torch.is_autocast_enabled(device) and torch.float64 not in (hidden.dtype, weight.dtype):
        return torch.get_autocast_dtype(device)
    if hidden.dtype != weight.dtype:
        raise TypeError(f"hidden is {hidden.dtype} but weight is {weight.dtype}: cast one, or call under autocast")
    return hidden.dtype
