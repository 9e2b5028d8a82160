"""Argument checks. Each error names the value, and comes before anything is launched."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from logitless.ops.head import Head
from logitless.ops.objective import OUTPUTS, LossOptions

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_head(head: Head, labels: Tensor) -> None:
    hidden, name = head.hidden, "logits" if head.weight is None else "hidden"
    _check_floats(name, hidden)
    if hidden.dim() == 0 or hidden.shape[-1] == 0:
        raise ValueError(f"{name} needs a last dimension that is not empty, got shape {list(hidden.shape)}")
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"target has shape {list(labels.shape)}, but {name} of shape {list(hidden.shape)} "
            f"needs {list(hidden.shape[:-1])}"
        )
    if head.weight is not None:
        _check_projection(head, head.weight)
    _check_number("logit_scale", head.scale)
    _check_number("temperature", head.temperature, positive=True)
    if head.softcap is not None:
        _check_number("softcap", head.softcap, positive=True)


def _check_projection(head: Head, weight: Tensor) -> None:
    hidden = head.hidden
    _check_floats("weight", weight)
    if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1] or (len(weight) == 0 and head.shard is None):
        hint = "; ZeRO-3 and FSDP show a weight like this outside its module's call, so use logitless.patch"
        raise ValueError(
            f"weight has shape {list(weight.shape)}, but hidden of shape {list(hidden.shape)} "
            f"needs [vocabulary, {hidden.shape[-1]}]{hint if weight.dim() == 1 else ''}"
        )
    check_device("weight", weight, hidden)
    if head.bias is not None:
        _check_companion("bias", head.bias, (len(weight),), hidden)
    if head.low_rank is not None:
        down, up = head.low_rank
        _check_companion("the low-rank input", down, (*hidden.shape[:-1], down.shape[-1]), hidden)
        _check_companion("the low-rank weight", up, (len(weight), down.shape[-1]), hidden)
    rows = len(weight) if head.shard is None else head.shard.vocab
    if head.width is not None and not 0 < head.width <= rows:
        raise ValueError(f"width must be in [1, {rows}], got {head.width}")


def check_options(head: Head, options: LossOptions, outputs: Sequence[str], scratch_bytes: int | None) -> None:
    if options.reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {options.reduction!r}")
    _check_number("label_smoothing", options.label_smoothing)
    if not 0 <= options.label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1], got {options.label_smoothing}")
    _check_number("z_loss", options.z_loss)
    if options.z_loss < 0:
        raise ValueError(f"z_loss must not be negative, got {options.z_loss}")
    _check_weights("class_weight", options.class_weight, (head.vocab,), head.hidden)
    _check_weights("token_weight", options.token_weight, head.hidden.shape[:-1], head.hidden)
    if isinstance(outputs, str):
        raise TypeError(f"outputs must be a sequence of names, such as ({outputs!r},), got the string {outputs!r}")
    for name in outputs:
        if name not in OUTPUTS:
            raise ValueError(f"unknown output {name!r}; choose from {', '.join(OUTPUTS)}")
    if scratch_bytes is not None:
        if not isinstance(scratch_bytes, int) or isinstance(scratch_bytes, bool):
            raise TypeError(f"scratch_bytes must be an int, got {scratch_bytes!r}")
        _check_number("scratch_bytes", scratch_bytes, positive=True)


def check_device(name: str, tensor: Tensor, hidden: Tensor) -> None:
    if tensor.device != hidden.device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {hidden.device}")


def _check_weights(name: str, weights: Tensor | None, shape: Sequence[int], hidden: Tensor) -> None:
    if weights is None:
        return
    _check_companion(name, weights, shape, hidden, floats=False)
    if weights.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which it would not get: detach it, or use reduction='none' and multiply"
        )


def _check_companion(name: str, tensor: Tensor, shape: Sequence[int], hidden: Tensor, floats: bool = True) -> None:
    (_check_floats if floats else _check_tensor)(name, tensor)
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    check_device(name, tensor, hidden)


def _check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if type(tensor).__name__ == "DTensor":
        raise TypeError(f"{name} is a DTensor; pass its local tensor, or let logitless.patch handle the sharding")
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_complex():
        raise TypeError(f"{name} must be a dense, real tensor with data, got {tensor.dtype} on {tensor.device}")


def _check_floats(name: str, tensor: Tensor) -> None:
    _check_tensor(name, tensor)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def _check_number(name: str, value: object, positive: bool = False) -> None:
    if not isinstance(value, (int, float)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (0 if positive else -math.inf) < value < math.inf:
        raise ValueError(f"{name} must be {'positive and ' if positive else ''}finite, got {value}")
