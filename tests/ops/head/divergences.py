"""Comparing a divergence and its gradients with fp64."""

import torch
import torch.nn.functional as F

import logitless
from tests.ops import reference


def plain(
    hidden, weight, teacher_hidden, teacher_weight, bias=None, teacher_bias=None, *, kind="forward_kl", beta=0.5,
    temperature=1.0, mask=None, token_weight=1.0, reduction="mean", logit_scale=1.0, softcap=None,
    teacher_logit_scale=1.0, teacher_softcap=None, scratch_bytes=None,
):  # fmt: skip
    p = reference.apply_epilogue(F.linear(hidden, weight, bias), logit_scale, softcap, temperature).softmax(-1)
    theirs = F.linear(teacher_hidden, teacher_weight, teacher_bias)
    q = reference.apply_epilogue(theirs, teacher_logit_scale, teacher_softcap, temperature).softmax(-1)

    def kl(a, b):
        return (a * (a.clamp(min=1e-300).log() - b.clamp(min=1e-300).log())).sum(-1)

    m = beta * q + (1 - beta) * p
    losses = {"forward_kl": kl(q, p), "reverse_kl": kl(p, q), "jsd": beta * kl(q, m) + (1 - beta) * kl(p, m)}[kind]
    mask = torch.ones_like(losses) if mask is None else mask
    losses = losses * mask * token_weight
    return losses if reduction == "none" else losses.sum() / (mask.sum().clamp(min=1) if reduction == "mean" else 1)


def inputs(setup, tokens=(3, 4), vocab=600, bias=True, hidden_size=32):
    student = setup.inputs(tokens, hidden_size, vocab, bias=bias)
    teacher = [
        None if x is None else x.detach() for x in setup.inputs(tokens, hidden_size + 8, vocab, bias=bias, seed=1)
    ]
    return [*student[:2], *teacher[:2], student[3], teacher[3]], student[2] != -100


def check(setup, tensors, upstream=None, function=logitless.linear_divergence, **options):
    want = reference.evaluate(plain, [reference.exact(x) for x in tensors], upstream, **options)
    got = reference.evaluate(function, tensors, upstream, **options)
    reference.assert_matches(got, want, setup.dtype)
    return got
