"""Distillation: a divergence between two heads' distributions."""

from typing import Any

import torch
from torch import Tensor

from logitless.ops.checks import check_number
from logitless.ops.head import checks
from logitless.ops.head.dispatch import project
from logitless.ops.head.labels import Targets
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.types import Head, Teacher


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    kind: str = "forward_kl",
    beta: float | None = None,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    token_weight: Tensor | None = None,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    scratch_bytes: int | None = None,
) -> Tensor:
    """The divergence between a student's distribution `p` and a teacher's `q`, holding neither's logits.

    `kind` is "forward_kl" for KL(q || p), "reverse_kl" for KL(p || q), or "jsd" for
    `beta * KL(q || m) + (1 - beta) * KL(p || m)` with `m = beta * q + (1 - beta) * p`; `beta` defaults to 0.5.
    The heads share a vocabulary and may differ in hidden size. Both logits are divided by `temperature`, and the
    result is not multiplied by its square. Only tokens where `mask` is true count. The teacher gets no gradient.
    """
    checks.check_direct_call(hidden, weight, mask)
    student = Head(hidden, weight, bias, scale=logit_scale, softcap=softcap, temperature=temperature)
    teacher = Head(
        teacher_hidden, teacher_weight, teacher_bias, None, teacher_logit_scale, teacher_softcap, temperature
    )
    checks.check_mask(mask, hidden)
    counted = hidden.new_ones(hidden.shape[:-1], dtype=torch.bool) if mask is None else mask != 0
    return project(
        student,
        Targets(counted.long() - 1, ignore_index=-1),
        LossOptions(reduction, token_weight=token_weight),
        teacher=Teacher(teacher, _beta(kind, beta)),
        scratch_bytes=scratch_bytes,
    ).value


def kind_for(beta: float) -> dict[str, Any]:
    """Return the options for a trainer's `beta`. At either end the JSD is 0, and they put a KL divergence there."""
    check_number("beta", beta)
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be in [0, 1], got {beta}")
    return {"kind": "jsd", "beta": beta} if 0 < beta < 1 else {"kind": "reverse_kl" if beta else "forward_kl"}


def _beta(kind: str, beta: float | None) -> float:
    if kind not in ("forward_kl", "reverse_kl", "jsd"):
        raise ValueError(f"kind must be 'forward_kl', 'reverse_kl' or 'jsd', got {kind!r}")
    if beta is None:
        return {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": 0.5}[kind]
    if kind != "jsd":
        raise ValueError(f"beta={beta} applies to kind='jsd', not to {kind!r}")
    check_number("beta", beta)
    if not 0 < beta < 1:
        raise ValueError(f"beta must lie strictly between 0 and 1, where the JSD is not 0, got {beta}")
    return beta
