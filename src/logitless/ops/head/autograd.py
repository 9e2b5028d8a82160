"""The head's forward and backward passes as one autograd Function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from logitless.ops.head.chunks import WEIGHTS
from logitless.ops.head.gradients import Pending
from logitless.ops.head.labels import ValidTokens
from logitless.ops.head.objective import OUTPUTS
from logitless.ops.head.passes import finalize_all, passes_for, running_on
from logitless.ops.head.types import Constants, Job, Needs, Operands


class FusedHead(Function):
    """Returns the loss, a copy of the placeholder logits, then the job's per-token outputs."""

    @staticmethod
    def forward(
        ctx: Any,
        job: Job,
        valid: ValidTokens,
        constants: Constants,
        needs: Needs,
        placeholder: Tensor | None,
        *tensors: Any,
    ) -> tuple[Tensor | None, ...]:
        operands = Operands(*tensors)
        early = _early_needs(job, operands, needs)
        later = Needs(*(need and not now for need, now in zip(needs, early, strict=True)))
        with running_on(operands.hidden.device):
            result = passes_for(job)(job, operands, valid, constants).forward(early, later)
        # A missing upstream gradient stays None, which tells the backward pass what it can skip.
        ctx.set_materialize_grads(False)
        # The weight is saved as it came, never a cast or a view: ZeRO-3 and FSDP swap its storage.
        # The rest is saved so that autograd notices if the caller changes it before the backward pass.
        ctx.save_for_backward(*operands, *(x if _is_tracked(x) else None for x in (*constants, valid.labels)))
        untracked = Constants._make(None if _is_tracked(x) else x for x in constants)
        ctx.call = job, valid, untracked, needs, result.stats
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
        job, valid, untracked, needs, stats = ctx.call
        saved = iter(ctx.saved_tensors)
        operands = Operands._make(next(saved) for _ in Operands._fields)
        constants = Constants._make(y if x is None else x for x, y in zip(untracked, saved, strict=False))
        scores = {name: other for name, other in zip(job.outputs, others, strict=True) if other is not None}
        # The early gradients are handed over without a copy, so a second backward pass recomputes them.
        pending, ctx.pending = ctx.pending, {}
        with running_on(operands.hidden.device):
            found = {} if scores or upstream is None else _use_early(job, valid, pending, upstream)
            del pending
            missing = Needs(*(need and name not in found for name, need in needs._asdict().items()))
            if any(missing) and (scores or upstream is not None):
                found |= passes_for(job)(job, operands, valid, constants).recompute(stats, upstream, scores, missing)
        shaped = (found[name].view(ctx.shapes[name]) if name in found else None for name in Operands._fields)
        return None, None, None, None, None, *shaped


def is_differentiable(job: Job, output: str) -> bool:
    """Say whether `output` gets a gradient. Scores beside a reduced loss or a divergence are only for logging."""
    return job.reduction == "none" and job.beta is None and OUTPUTS[output].differentiable


def _is_tracked(constant: object) -> bool:
    """Tensors made in inference mode, as a teacher's may be, have no version to check and cannot be saved."""
    return isinstance(constant, Tensor) and not constant.is_inference()


def _early_needs(job: Job, operands: Operands, needs: Needs) -> Needs:
    """Choose the gradients that the forward pass computes, while it has the exponentials at hand.

    A scalar loss's gradients differ from the final ones by one number. For per-token results the inputs' gradients
    can be rescaled afterwards, row by row, unless another score adds to them; the weights' only if all rows agree.
    """
    if operands.weight is None:
        return Needs()
    if job.reduction != "none":
        return needs
    if job.shard is not None or "selected" in job.outputs:
        return Needs()
    if job.uniform:
        return needs
    # The weights' recomputation can serve the inputs too, whichever scores turn out to be used.
    will_recompute = needs.weights and any(is_differentiable(job, name) for name in job.outputs)
    return Needs() if will_recompute else needs.only_inputs()


def _use_early(job: Job, valid: ValidTokens, pending: dict[str, Pending], upstream: Tensor) -> dict[str, Tensor]:
    if job.reduction != "none":
        return finalize_all(job, pending, upstream)
    each = valid.take(upstream)
    # An ignored token's upstream gradient may be NaN, as under a mean over an empty row. Its own must stay 0.
    inputs = {name: early for name, early in pending.items() if name not in WEIGHTS}
    found = finalize_all(job, inputs, valid.spread(each))
    weights = {name: early for name, early in pending.items() if name in WEIGHTS}
    if weights and bool((each == each[:1]).all()):  # this waits for the device, which is far cheaper than a matmul
        found |= finalize_all(job, weights, each[:1].sum())
    return found
