"""Contenders for per-token scores and for distillation."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from logitless import linear_cross_entropy, linear_divergence, linear_log_probs
from logitless.bench.head.contenders import Contender, Loss, liger, require_gpu, route_name
from logitless.bench.head.inputs import Inputs
from logitless.bench.head.reference import JSD_BETA, Outputs
from logitless.bench.memory import with_peak_bytes
from logitless.compat.trl import log_prob_chunk_size

Scorer = Callable[[Tensor, Tensor, Tensor], Outputs]
Variant = Callable[[Inputs, tuple[str, ...]], dict[str, Scorer]]


def our_scores(inputs: Inputs, outputs: tuple[str, ...], uniform: bool = False) -> dict[str, Scorer]:
    def scores(hidden: Tensor, weight: Tensor, target: Tensor) -> Outputs:
        found = linear_log_probs(hidden, weight, target, outputs=outputs, uniform_upstream=uniform)
        return {name: getattr(found, name) for name in ("log_probs", *outputs)}

    return {route_name(inputs): scores}


def trl_scores(inputs: Inputs, outputs: tuple[str, ...]) -> dict[str, Scorer]:
    require_gpu(inputs)
    from trl.kernels import ChunkedLogProbFunction

    columns = log_prob_chunk_size()

    def scores(hidden: Tensor, weight: Tensor, target: Tensor) -> Outputs:
        found = ChunkedLogProbFunction.apply(hidden, weight, None, target, 1.0, columns, None, 1.0, outputs, None, None)
        return dict(zip(("log_probs", *outputs), found, strict=False))

    return {"": scores}


def liger_scores(inputs: Inputs, outputs: tuple[str, ...]) -> dict[str, Scorer]:
    loss: Callable[..., Tensor] = liger(inputs)[""]
    return {"": lambda *tensors: {"log_probs": -loss(*tensors, reduction="none")}}


def as_contender(variant: Variant, outputs: tuple[str, ...] = ()) -> Contender:
    """The loss is the negative log-probabilities' mean, weighted by the inputs' upstream gradients if they have any."""

    def contender(inputs: Inputs) -> dict[str, Loss]:
        def loss(scorer: Scorer, *tensors: Tensor) -> Outputs:
            scores = scorer(*tensors)
            terms = scores["log_probs"].float() * (1.0 if inputs.upstream is None else inputs.upstream)
            return {"loss": -terms.mean(), **scores}

        return {setting: partial(loss, scorer) for setting, scorer in variant(inputs, outputs).items()}

    return contender


def ours_in_ligers_memory(inputs: Inputs) -> dict[str, Loss]:
    """The cap is measured: Liger's default peak, less the gradients."""
    trained = [tensor.detach().requires_grad_() for tensor in (inputs.hidden, inputs.weight)]
    loss: Callable[..., Tensor] = liger(inputs)[""]
    torch.autograd.grad(loss(*trained, inputs.target), trained)  # The first call also allocates lasting workspaces.
    _, peak = with_peak_bytes(lambda: torch.autograd.grad(loss(*trained, inputs.target), trained), inputs.hidden.device)
    # The allocator rounds our blocks up, and the table shows what it gave.
    cap = peak - sum(tensor.nbytes for tensor in trained) - 2**21
    return {route_name(inputs): partial(linear_cross_entropy, scratch_bytes=cap)}


def our_divergence(inputs: Inputs) -> dict[str, Loss]:
    return {route_name(inputs): lambda x, w, _: linear_divergence(x, w, *inputs.teacher, kind="jsd", beta=JSD_BETA)}


def trl_divergence(inputs: Inputs) -> dict[str, Loss]:
    require_gpu(inputs)
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def loss(hidden: Tensor, weight: Tensor, _: Tensor) -> Tensor:
        options = (JSD_BETA, 1.0, 1.0, None, 1.0, None)  # then the temperature, and each head's scale and cap
        return ChunkedDivergenceFunction.apply(hidden, weight, None, *inputs.teacher, None, *options)[0].mean()

    return {"": loss}


def liger_divergence(inputs: Inputs) -> dict[str, Loss]:
    require_gpu(inputs)
    from liger_kernel.transformers.functional import liger_fused_linear_jsd

    return {"": lambda x, w, _: liger_fused_linear_jsd(x, w, *inputs.teacher, jsd_beta=JSD_BETA)}


LOG_PROBS = {
    "logitless": as_contender(our_scores),
    "trl": as_contender(trl_scores),
    "liger": as_contender(liger_scores),
}
ENTROPY = {"logitless": as_contender(our_scores, ("entropy",)), "trl": as_contender(trl_scores, ("entropy",))}
# TRL's SFT trainer takes the mean of log-probs, and logs the entropy.
SFT = {**ENTROPY, "logitless": as_contender(partial(our_scores, uniform=True), ("entropy",))}
TIGHT: dict[str, Contender] = {"logitless": ours_in_ligers_memory, "liger": liger}
DIVERGENCE: dict[str, Contender] = {"logitless": our_divergence, "trl": trl_divergence, "liger": liger_divergence}
