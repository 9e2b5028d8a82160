"""The engine as an autograd node."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from logitless.ops.head.chunks import WEIGHTS
from logitless.ops.head.divergence_passes import engine_for
from logitless.ops.head.gradients import Pending
from logitless.ops.head.labels import Kept
from logitless.ops.head.objective import OUTPUTS
from logitless.ops.head.passes import finish, running_on
from logitless.ops.head.types import Constants, Job, Needs, Operands


class FusedHead(Function):
    """Returns the value, the placeholder's copy, then the job's outputs."""

    @staticmethod
    def forward(
        ctx: Any, job: Job, kept: Kept, constants: Constants, needs: Needs, placeholder: Tensor | None, *tensors: Any
    ) -> tuple[Tensor | None, ...]:
        operands = Operands(*tensors)
        early = _early_needs(job, operands, needs)
        later = Needs(*(need and not now for need, now in zip(needs, early, strict=True)))
        with running_on(operands.hidden.device):
            result = engine_for(job)(job, operands, kept, constants).forward(early, later)
        # A missing upstream gradient stays None, which tells the backward pass what it can skip.
        ctx.set_materialize_grads(False)
        # The weight is saved as it came, never a cast or a view: ZeRO-3 and FSDP swap its storage.
        # The rest is saved so that autograd notices if the caller changes it before the backward pass.
        ctx.save_for_backward(*operands, *(x if _is_tracked(x) else None for x in (*constants, kept.labels)))
        untracked = Constants._make(None if _is_tracked(x) else x for x in constants)
        ctx.call = job, kept, untracked, needs, result.stats
        ctx.pending = result.pending
        ctx.shapes = {name: tensor.shape for name, tensor in operands._asdict().items() if tensor is not None}
        # An output that is a view would refuse to be changed in place, as in Trainer's `loss *= ranks`.
        value, outputs = result.value.clone(), [output.clone() for output in result.outputs]
        named = zip(job.outputs, outputs, strict=True)
        ctx.mark_non_differentiable(*(output for name, output in named if not is_differentiable(job, name)))
        return value, None if placeholder is None else placeholder.clone(), *outputs

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor | None, _placeholder: Tensor | None, *others: Tensor | None
    ) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("logitless has no second derivatives, so it cannot run with create_graph=True")
        job, kept, untracked, needs, stats = ctx.call
        saved = iter(ctx.saved_tensors)
        operands = Operands._make(next(saved) for _ in Operands._fields)
        constants = Constants._make(y if x is None else x for x, y in zip(untracked, saved, strict=False))
        scores = {name: other for name, other in zip(job.outputs, others, strict=True) if other is not None}
        # The early gradients are handed over without a copy, so a second backward pass recomputes them.
        pending, ctx.pending = ctx.pending, {}
        with running_on(operands.hidden.device):
            found = {} if scores or upstream is None else _use_early(job, kept, pending, upstream)
            del pending
            missing = Needs(*(need and name not in found for name, need in needs._asdict().items()))
            if any(missing) and (scores or upstream is not None):
                found |= engine_for(job)(job, operands, kept, constants).recompute(stats, upstream, scores, missing)
        shaped = (found[name].view(ctx.shapes[name]) if name in found else None for name in Operands._fields)
        return None, None, None, None, None, *shaped


def is_differentiable(job: Job, output: str) -> bool:
    """Scores beside a reduced loss or a divergence are for logging."""
    return job.reduction == "none" and job.beta is None and OUTPUTS[output].differentiable


def _is_tracked(constant: object) -> bool:
    """Tensors made in inference mode, as a teacher's may be, have no version to check and cannot be saved."""
    return isinstance(constant, Tensor) and not constant.is_inference()


def _early_needs(job: Job, operands: Operands, needs: Needs) -> Needs:
    """The gradients that the forward pass computes, while it has the exponentials at hand.

    A scalar loss's gradients differ from the final ones by one number. For per-token results the inputs' gradients
    can be put right afterwards, row by row, unless another score adds to them; the weights' only if all rows agree.
    """
    if operands.weight is None:
        return Needs()
    if job.reduction != "none":
        return needs
    if job.shard is not None or "picked" in job.outputs:
        return Needs()
    if job.uniform:
        return needs
    # The weights' recomputation can serve the inputs too, whichever scores turn out to be used.
    return (
        Needs() if needs.weights and any(is_differentiable(job, name) for name in job.outputs) else needs.only_inputs()
    )


def _use_early(job: Job, kept: Kept, pending: dict[str, Pending], upstream: Tensor) -> dict[str, Tensor]:
    if job.reduction != "none":
        return finish(job, pending, upstream)
    each = kept.take(upstream)
    # An ignored token's upstream gradient may be NaN, as under a mean over an empty row. Its own must stay 0.
    found = finish(job, {name: early for name, early in pending.items() if name not in WEIGHTS}, kept.spread(each))
    weights = {name: early for name, early in pending.items() if name in WEIGHTS}
    if weights and bool((each == each[:1]).all()):  # this waits for the device, which is far cheaper than a product
        found |= finish(job, weights, each[:1].sum())
    return found
