"""The engine as an autograd node."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from logitless.ops.engine import Engine, early_needs, finish, running_on
from logitless.ops.job import Job, Needs, Operands, Weighting
from logitless.ops.objective import OUTPUTS
from logitless.ops.targets import Kept


class Projection(Function):
    """Returns the value, the link's copy, then the job's outputs."""

    @staticmethod
    def forward(
        ctx: Any, job: Job, kept: Kept, weighting: Weighting, needs: Needs, link: Tensor | None, *tensors: Any
    ) -> tuple[Tensor | None, ...]:
        operands = Operands(*tensors)
        with running_on(operands.hidden.device):
            result = Engine(job, operands, kept, weighting).forward(early_needs(job, operands, needs))
        # A missing upstream gradient stays None, which tells the backward pass what it can skip.
        ctx.set_materialize_grads(False)
        # The operands are saved as they came, never a cast or a view: ZeRO-3 and FSDP swap a weight's storage.
        # The rest is saved so that autograd notices if the caller changes it before the backward pass.
        ctx.save_for_backward(*operands, kept.labels, weighting.class_weight, weighting.token_weight)
        ctx.call = job, kept, weighting, needs, result.stats
        ctx.pending = result.pending
        ctx.shapes = {name: tensor.shape for name, tensor in operands._asdict().items() if tensor is not None}
        # An output that is a view would refuse to be changed in place, as in Trainer's `loss *= ranks`.
        value, outputs = result.value.clone(), [output.clone() for output in result.outputs]
        named = zip(job.outputs, outputs, strict=True)
        ctx.mark_non_differentiable(*(output for name, output in named if not is_differentiable(job, name)))
        return value, None if link is None else link.clone(), *outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _link: Tensor | None, *others: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("logitless has no second derivatives, so it cannot run with create_graph=True")
        job, kept, weighting, needs, stats = ctx.call
        operands = Operands(*ctx.saved_tensors[: len(Operands._fields)])
        scores = {name: other for name, other in zip(job.outputs, others, strict=True) if other is not None}
        # The early gradients are handed over without a copy, so a second backward pass recomputes them.
        pending, ctx.pending = ctx.pending, {}
        if scores or upstream is None:
            pending.clear()
        with running_on(operands.hidden.device):
            found = finish(job, pending, upstream)
            missing = Needs(*(need and name not in found for name, need in needs._asdict().items()))
            if any(missing) and (scores or upstream is not None):
                found |= Engine(job, operands, kept, weighting).recompute(stats, upstream, scores, missing)
        shaped = (found[name].view(ctx.shapes[name]) if name in found else None for name in Operands._fields)
        return None, None, None, None, None, *shaped


def is_differentiable(job: Job, output: str) -> bool:
    """Scores beside a reduced loss are for logging."""
    return job.reduction == "none" and OUTPUTS[output].differentiable
