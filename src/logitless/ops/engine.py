"""The forward and the backward computation of one call, without autograd."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels.rows import Pull, Stats, Tail
from logitless.ops import shards
from logitless.ops.gradients import Pending, settle
from logitless.ops.job import Job, Needs, Operands, Weighting
from logitless.ops.objective import OUTPUTS, LossOptions, Objective, Softmax, add_score_gradients
from logitless.ops.products import widened
from logitless.ops.routes import row_function
from logitless.ops.sweep import Projector
from logitless.ops.targets import Kept


class Forward(NamedTuple):
    value: Tensor
    outputs: list[Tensor]
    stats: Stats
    pending: dict[str, Pending]


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """The engine casts by hand, so autocast must not."""
    with hardware.launching_on(device), torch.autocast(device.type, enabled=False):
        yield


def optional_stats(job: Job) -> set[str]:
    names = {name for output in job.outputs for name in OUTPUTS[output].stats}
    return names | {"logit_sum"} if job.label_smoothing else names


def early_needs(job: Job, operands: Operands, needs: Needs) -> Needs:
    """The gradients that the forward pass computes, while it has the exponentials at hand.

    A scalar loss's gradients differ from the final ones by one number. For per-token results only the inputs'
    gradients can be put right afterwards, row by row, and only if no other score adds to them.
    """
    if operands.weight is None:
        return Needs()
    if job.reduction != "none":
        return needs
    scored = any(OUTPUTS[name].differentiable for name in job.outputs)
    return Needs() if job.shard is not None or (scored and needs.weights) else needs.only_inputs()


class Engine:
    def __init__(self, job: Job, operands: Operands, kept: Kept, weighting: Weighting) -> None:
        self.job, self.kept, self.dtype = job, kept, widened(job.dtype)
        bias = None if operands.bias is None else operands.bias[:, None]
        hidden, down = (None if x is None else x.reshape(-1, x.shape[-1]) for x in (operands.hidden, operands.down))
        self.operands = operands._replace(hidden=hidden, down=down, bias=bias)  # type: ignore[arg-type]
        options = LossOptions(job.reduction, job.label_smoothing, job.z_loss, *weighting[:2])
        self.objective = Objective(options, kept, job.vocab, weighting.divisor, self.dtype)
        start = 0 if job.shard is None else min(job.shard.start, job.vocab)
        held = job.vocab if operands.weight is None else len(operands.weight)
        self.columns = slice(start, min(start + held, job.vocab))
        self.tail = Tail(
            job.scale,
            job.cap,
            None if operands.bias is None else operands.bias.contiguous(),
            None if self.objective.class_weight is None else self.objective.class_weight[self.columns],
        ).columns(slice(0, self.columns.stop - start))

    def forward(self, needs: Needs) -> Forward:
        """`needs` are the gradients to compute now, for an upstream gradient of 1."""
        job, labels = self.job, self.kept.labels
        stats = Stats.allocate(len(labels), optional_stats(job), self.dtype, labels.device)
        pull = self.objective.pull() if any(needs) else None
        # A shard's sums are incomplete until they are merged, and fp16's range depends on the z-loss's logsumexp.
        has_fp16 = torch.float16 in (job.dtype, *(tensor.dtype for tensor in self.operands if tensor is not None))
        if job.shard is None and not (job.z_loss and has_fp16):
            pending = self._run(stats, True, pull, needs)
        else:
            self._run(stats, True, None, Needs())
            stats = stats if job.shard is None else shards.merge(stats, job.shard)
            pending = {} if pull is None else self._run(stats, False, pull, needs)
        softmax = Softmax(stats, labels, job.vocab)
        outputs = [self.kept.spread(OUTPUTS[name].compute(softmax)) for name in job.outputs]
        return Forward(self.objective.value(softmax), outputs, stats, pending)

    def recompute(
        self, stats: Stats, upstream: Tensor | None, scores: Mapping[str, Tensor], needs: Needs
    ) -> dict[str, Tensor]:
        """Gradients for any upstream gradients of the value and of the scores, at the price of one more product."""
        if upstream is not None and self.job.reduction == "none":
            upstream = self.kept.take(upstream)
        pull = self.objective.pull(0.0 if upstream is None else upstream)
        if scores:
            scores = {name: self.kept.take(gradient) for name, gradient in scores.items()}
            pull = add_score_gradients(pull, scores, Softmax(stats, self.kept.labels, self.job.vocab))
        return finish(self.job, self._run(stats, False, pull, needs), None)

    def _run(self, stats: Stats, measure: bool, pull: Pull | None, needs: Needs) -> dict[str, Pending]:
        if not len(self.kept.labels) or self.columns.start == self.columns.stop:
            if measure:
                shards.fill_as_empty(stats)
            wanted = zip(Operands._fields, self.operands, needs, strict=True)
            return {name: Pending(x.new_zeros(x.shape), None) for name, x, need in wanted if need and x is not None}
        if self.operands.weight is None:
            return self._run_on_logits(stats, measure, pull)
        projector = Projector(self.operands, self.kept, self.job, self.tail, self.columns)
        return projector.run(stats, measure=measure, pull=pull, needs=needs)

    def _run_on_logits(self, stats: Stats, measure: bool, pull: Pull | None) -> dict[str, Pending]:
        logits, index, out = self.operands.hidden, self.kept.index, None
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        if pull is not None:
            out = logits.new_empty(logits.shape) if index is None else logits.new_zeros(logits.shape)
        softmax_rows = row_function(self.job.route)
        softmax_rows(logits, self.kept.labels, self.tail, stats, measure=measure, pull=pull, out=out, index=index)
        return {} if out is None else {"hidden": Pending(out, None)}


def finish(job: Job, pending: Mapping[str, Pending], upstream: Tensor | None) -> dict[str, Tensor]:
    """Turn pending gradients into final ones, in place."""
    if upstream is not None and job.reduction == "none":
        upstream = upstream.reshape(-1, 1)
    gradients = {name: settle(gradient, upstream, job.route != "torch") for name, gradient in pending.items()}
    for name in ("hidden", "down"):
        if job.shard is not None and name in gradients:  # each rank has seen only its own columns
            dist.all_reduce(gradients[name], group=job.shard.group)
    return gradients
