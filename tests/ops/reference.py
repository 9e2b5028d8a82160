"""The plain fp64 definitions that the ops are tested against, and the comparisons."""

import torch
import torch.nn.functional as F

# Relative L2 error. bf16 rounds to 1.7e-3 and the routes round two to four times. fp16's logits are rounded too.
GRADIENT_ERROR = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 5e-3}
LOSS_ERROR = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-5}


def apply_epilogue(logits, logit_scale=1.0, softcap=None, temperature=1.0):
    logits = logits * logit_scale
    return (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature


def cross_entropy(
    logits, target, *, class_weight=None, token_weight=None, ignore_index=-100, reduction="mean",
    label_smoothing=0.0, z_loss=0.0, **epilogue,
):  # fmt: skip
    z = apply_epilogue(logits.to(torch.promote_types(logits.dtype, torch.float32)), **epilogue).reshape(
        -1, logits.shape[-1]
    )
    labels = target.reshape(-1).long()
    valid = labels != ignore_index
    class_weight = None if class_weight is None else class_weight.to(z.dtype)
    losses = F.cross_entropy(
        z, labels, class_weight, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
    )
    if z_loss:
        losses = losses + z_loss * z.logsumexp(-1).square() * valid
    if token_weight is not None:
        losses = losses * token_weight.reshape(-1)
    if reduction == "none":
        return losses.view(target.shape)
    divisor = valid.sum() if class_weight is None else class_weight[labels[valid]].sum()
    return losses.sum() / divisor if reduction == "mean" and divisor else losses.sum()


def linear_cross_entropy(hidden, weight, target, bias=None, *, scratch_bytes=None, **options):
    return cross_entropy(F.linear(hidden, weight, bias), target, **options)


def scores(z, target):
    """Per-token results of finished logits, 0 where the target is -100."""
    log_p = z.log_softmax(-1)
    values = {
        "log_probs": log_p.gather(-1, target.clamp(min=0)[..., None])[..., 0],
        "entropy": -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1),
        "logsumexp": z.logsumexp(-1),
        "mean_logits": z.mean(-1),
        "log_sum_sq_probs": (2 * log_p).logsumexp(-1),
        "predicted": z.argmax(-1),
        "is_top1": z.argmax(-1) == target,
    }
    return {name: torch.where(target != -100, value, torch.zeros_like(value)) for name, value in values.items()}


def exact(tensor):
    """An fp64 leaf with the same values."""
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def evaluate(function, tensors, upstream=None, **options):
    """The result, then the gradient of each tensor that wants one."""
    result = function(*tensors, **options)
    trained = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    if not trained:
        return [result]
    upstream = torch.ones_like(result) if upstream is None else upstream.to(result)
    return [result.detach(), *torch.autograd.grad(result, trained, upstream)]


def error(got, want):
    assert got.shape == want.shape
    got, want = got.detach().double(), want.detach().double()
    return ((got - want).norm() / want.norm().clamp(min=1e-300)).nan_to_num(torch.inf).item()


def assert_matches(got, want, dtype):
    """Compares two results of `evaluate`, computed with matmuls in `dtype` and in fp64."""
    errors = [error(a, b) for a, b in zip(got, want, strict=True)]
    assert errors[0] <= LOSS_ERROR[dtype], errors
    assert all(value <= GRADIENT_ERROR[dtype] for value in errors[1:]), errors
