"""Comparing per-token scores and their gradients with fp64."""

import dataclasses
import math

import torch
import torch.nn.functional as F

import logitless
from tests.ops import reference
from tests.ops.setups import DEVICE

DIFFERENTIABLE = ("log_probs", "entropy", "logsumexp", "mean_logits")
OUTPUTS = (*DIFFERENTIABLE, "log_sum_sq_probs", "predicted", "is_top1")
TRANSFORM = {"logit_scale": 0.8, "softcap": 6.0, "temperature": 0.7}


def ours(*tensors, **options):
    scores = logitless.linear_log_probs(*tensors, **options)
    return {field.name: getattr(scores, field.name) for field in dataclasses.fields(scores)}


def plain(hidden, weight, target, bias=None, *, score_ids=None, support_ids=None, **options):
    epilogue = {name: value for name, value in options.items() if name in TRANSFORM}
    z = reference.apply_epilogue(F.linear(hidden, weight, bias), **epilogue)
    found, valid, own = reference.scores(z, target), (target != -100)[..., None], target.clamp(min=0)[..., None]
    normaliser = z.logsumexp(-1, keepdim=True)
    if support_ids is not None:
        allowed = (torch.cat([support_ids, own], -1)[..., None] == torch.arange(z.shape[-1], device=z.device)).any(-2)
        normaliser = z.masked_fill(~allowed, -math.inf).logsumexp(-1, keepdim=True)
        found["log_probs"] = ((z.gather(-1, own) - normaliser) * valid)[..., 0]
    if score_ids is not None:
        found["score_log_probs"] = (z.gather(-1, score_ids.clamp(min=0)) - normaliser) * (valid & (score_ids >= 0))
    return found


def combined(scores, used):
    """A scalar whose upstream gradients differ from token to token, in size and in sign."""
    random = torch.Generator().manual_seed(5)
    return sum((scores[name] * torch.randn(scores[name].shape, generator=random).to(DEVICE)).sum() for name in used)


def check(setup, tensors, used=("log_probs",), function=ours, **options):
    exact = [reference.exact(tensor) for tensor in tensors]
    got, want = function(*tensors, **options), plain(*exact, **options)
    for name in {"log_probs", *options.get("outputs", ()), *used}:
        assert reference.error(got[name], want[name]) <= reference.LOSS_ERROR[setup.dtype], name
    trained = [at for at, tensor in enumerate(tensors) if tensor is not None and tensor.requires_grad]
    gradients = torch.autograd.grad(combined(got, used), [tensors[at] for at in trained])
    expected = torch.autograd.grad(combined(want, used), [exact[at] for at in trained])
    errors = [reference.error(a, b) for a, b in zip(gradients, expected, strict=True)]
    assert max(errors) <= reference.GRADIENT_ERROR[setup.dtype], errors
    return got


def chosen_ids(target, count, seed):
    """With padding, repeats, and the target among them."""
    ids = torch.randint(150, (*target.shape, count), generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    ids[..., 0], ids[..., 1], ids[..., -1] = target.clamp(min=0), ids[..., 2], -1
    return ids
