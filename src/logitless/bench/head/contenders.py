"""Ways to compute the mean cross-entropy from hidden states, a head and labels.

A contender maps each of its settings to a loss function. It imports its library only when asked, so that a missing or
broken one costs a row of the table and no more.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless import linear_cross_entropy
from logitless.bench.failures import Unavailable
from logitless.bench.head.inputs import Inputs
from logitless.ops.head.routes import choose_fp8, choose_route
from logitless.ops.head.types import Head

Loss = Callable[[Tensor, Tensor, Tensor], Any]  # the loss, or `Outputs` with it under "loss"
Contender = Callable[[Inputs], dict[str, Loss]]

LIGER_CHUNK_CONSTANTS = (4, 8, 16, 32)


def stock_loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Do as transformers' models do: build all the logits, widened to fp32."""
    return F.cross_entropy(F.linear(hidden, weight).float(), target)


def route_name(inputs: Inputs) -> str:
    hidden = inputs.hidden
    return f"{choose_route(hidden.device, hidden.dtype, hidden.shape[-1], divergence=bool(inputs.teacher)).name} route"


def ours(inputs: Inputs) -> dict[str, Loss]:
    return {route_name(inputs): linear_cross_entropy}


def ours_in_fp8(inputs: Inputs) -> dict[str, Loss]:
    hidden = inputs.hidden
    route = choose_fp8(choose_route(hidden.device, hidden.dtype, hidden.shape[-1]), Head(hidden, inputs.weight), None)
    if not route.fp8:
        raise Unavailable(route.fp8_unsupported_reason)
    return {"": partial(linear_cross_entropy, precision="fp8")}


def eager(inputs: Inputs) -> dict[str, Loss]:
    return {"": stock_loss}


def compiled(inputs: Inputs) -> dict[str, Loss]:
    # Each shape gets kernels of its own, and only a few may be cached for one function.
    torch.compiler.reset()
    return {"": torch.compile(stock_loss, dynamic=False, fullgraph=True)}


def liger(inputs: Inputs) -> dict[str, Loss]:
    require_gpu(inputs)
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return {"": liger_fused_linear_cross_entropy}


def liger_tuned(inputs: Inputs) -> dict[str, Loss]:
    loss: Callable[..., Tensor] = liger(inputs)[""]
    return {f"chunk_mem_const={value}": partial(loss, chunk_mem_const=value) for value in LIGER_CHUNK_CONSTANTS}


def torch_chunked(inputs: Inputs) -> dict[str, Loss]:
    loss = getattr(F, "linear_cross_entropy", None)
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    if loss is None or options is None:
        raise Unavailable(f"torch {torch.__version__} has no chunked linear_cross_entropy")
    return {"": partial(loss, options=options())}


def cut_cross_entropy(inputs: Inputs) -> dict[str, Loss]:
    require_gpu(inputs)
    import cut_cross_entropy

    return {"": cut_cross_entropy.linear_cross_entropy}


def require_gpu(inputs: Inputs) -> None:
    if not inputs.hidden.is_cuda:
        raise Unavailable("needs a GPU")


CROSS_ENTROPY: dict[str, Contender] = {
    "logitless": ours,
    "logitless-fp8": ours_in_fp8,
    "eager": eager,
    "compile": compiled,
    "liger": liger,
    "liger-best": liger_tuned,
    "torch-chunked": torch_chunked,
    "cce": cut_cross_entropy,
}
