"""The loss and its gradients in high precision, a chunk of rows at a time so that any N fits.

On a GPU, 16-bit inputs go through one tensor-core matmul with fp32 output. Their products are exact in fp32, so these
are fp32 logits at a fraction of an fp32 matmul's cost. The softmax and both gradient matmuls are plain fp32, with
TF32 off. On a CPU, and for fp32 inputs, everything is fp64.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from logitless.bench.head.inputs import Inputs, row_chunks
from logitless.ops.checks import IGNORE_INDEX

Outputs = dict[str, Tensor]


JSD_BETA = 0.5
PER_TOKEN = ("log_probs", "entropy")


def head_reference(inputs: Inputs) -> Outputs:
    """Compute the mean cross-entropy with the per-token scores, or the mean JSD if the inputs have a teacher."""
    tensor_cores = inputs.hidden.is_cuda and inputs.hidden.element_size() == 2
    dtype = torch.float32 if tensor_cores else torch.float64

    def log_softmax(x: Tensor, w: Tensor) -> Tensor:
        return (torch.mm(x, w.T, out_dtype=dtype) if tensor_cores else x.to(dtype) @ w.to(dtype).T).log_softmax(dim=1)

    weight = inputs.weight.to(dtype)
    kept = (inputs.target != IGNORE_INDEX).nonzero()[:, 0]
    shares = (torch.ones_like(inputs.target, dtype=dtype) if inputs.upstream is None else inputs.upstream) / len(kept)
    found = {name: torch.zeros_like(inputs.target, dtype=dtype) for name in ("losses", "entropy")}
    d_hidden, d_weight = torch.zeros_like(inputs.hidden, dtype=dtype), torch.zeros_like(weight)
    with _without_tf32():
        for chunk in row_chunks(len(kept), len(weight)):
            rows = kept[chunk]
            log_p = log_softmax(inputs.hidden[rows], inputs.weight)
            found["entropy"][rows] = -(log_p.exp() * log_p).sum(1)
            if inputs.teacher:
                losses, d_logits = _jsd(log_p, log_softmax(inputs.teacher[0][rows], inputs.teacher[1]))
            else:
                losses, d_logits = _cross_entropy(log_p, inputs.target[rows, None])
            found["losses"][rows] = losses
            d_hidden[rows] = d_logits.mul_(shares[rows, None]) @ weight
            d_weight.addmm_(d_logits.T, inputs.hidden[rows].to(dtype))
    loss = (found["losses"].double() * shares).sum()
    return {"loss": loss, "dX": d_hidden, "dW": d_weight, "log_probs": -found["losses"], "entropy": found["entropy"]}


def relative_error(value: Tensor, reference: Tensor, scale: float = 1.0) -> float:
    """Return the L2 distance of `value / scale` from the reference, as a share of the reference's norm."""
    difference = value.to(reference.dtype, copy=True).div_(scale).sub_(reference)
    return float(difference.norm() / reference.norm().clamp_min(torch.finfo(reference.dtype).tiny))


def largest_error(value: Tensor, reference: Tensor) -> float:
    return float((value - reference).abs().max())


def _cross_entropy(log_p: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    picked = log_p.gather(1, target)
    return -picked[:, 0], log_p.exp_().scatter_(1, target, picked.expm1())


def _jsd(log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    """Differentiate by autograd, so that the reference does not share our derivation."""
    logits = log_p.requires_grad_()
    log_p = logits.log_softmax(dim=1)
    log_m = torch.logaddexp(log_p + math.log(1 - JSD_BETA), log_q + math.log(JSD_BETA))
    losses = (JSD_BETA * log_q.exp() * (log_q - log_m) + (1 - JSD_BETA) * log_p.exp() * (log_p - log_m)).sum(1)
    return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0]


@contextmanager
def _without_tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
