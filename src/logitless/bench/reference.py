"""The loss and its gradients in high precision, a chunk of rows at a time so that any N fits.

On a GPU, 16-bit inputs go through one tensor-core product with fp32 output. Their products are exact in fp32, so these
are fp32 logits at a fraction of an fp32 product's cost. The softmax and both gradient products are plain fp32, with
TF32 off. On a CPU, and for fp32 inputs, everything is fp64.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from logitless.bench.inputs import IGNORE_INDEX, Inputs, row_chunks

Outputs = dict[str, Tensor]


def cross_entropy_reference(inputs: Inputs) -> Outputs:
    tensor_cores = inputs.hidden.is_cuda and inputs.hidden.element_size() == 2
    wide = torch.float32 if tensor_cores else torch.float64
    weight = inputs.weight.to(wide)
    kept = (inputs.target != IGNORE_INDEX).nonzero()[:, 0]
    loss = weight.new_zeros((), dtype=torch.float64)
    d_hidden, d_weight = torch.zeros_like(inputs.hidden, dtype=wide), torch.zeros_like(weight)
    with _without_tf32():
        for chunk in row_chunks(len(kept), len(weight)):
            rows = kept[chunk]
            hidden = inputs.hidden[rows]
            logits = torch.mm(hidden, inputs.weight.T, out_dtype=wide) if tensor_cores else hidden.to(wide) @ weight.T
            total, d_logits = _summed_loss(logits, inputs.target[rows, None])
            loss += total
            d_hidden[rows] = d_logits @ weight
            d_weight.addmm_(d_logits.T, hidden.to(wide))
    return {"loss": loss / len(kept), "dX": d_hidden.div_(len(kept)), "dW": d_weight.div_(len(kept))}


def relative_error(value: Tensor, reference: Tensor, scale: float = 1.0) -> float:
    """The L2 distance of `value / scale` from the reference, as a share of the reference's norm."""
    difference = value.to(reference.dtype, copy=True).div_(scale).sub_(reference)
    return float(difference.norm() / reference.norm().clamp_min(torch.finfo(reference.dtype).tiny))


def _summed_loss(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = logits.log_softmax(dim=1)
    picked = log_probs.gather(1, target)
    return -picked.sum(), log_probs.exp_().scatter_(1, target, picked.expm1())


@contextmanager
def _without_tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
