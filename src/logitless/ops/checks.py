"""Argument checks. Each error names the value, and comes before anything is launched."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
IGNORE_INDEX = -100
FP8_ALL = "fp8-all"


def asks_for_fp8(precision: str, has_decoder: bool = False) -> bool:
    """Tell whether the head is to use FP8."""
    if not isinstance(precision, str) or precision not in ("exact", "fp8", *[FP8_ALL] * has_decoder):
        choices = f"'exact', 'fp8' or {FP8_ALL!r}" if has_decoder else "'exact' or 'fp8'"
        raise ValueError(f"precision must be {choices}, got {precision!r}")
    return precision != "exact"


def check_device(name: str, tensor: Tensor, hidden: Tensor) -> None:
    if tensor.device != hidden.device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {hidden.device}")


def check_companion(name: str, tensor: Tensor, shape: Sequence[int], hidden: Tensor, floats: bool = True) -> None:
    (check_floats if floats else check_tensor)(name, tensor)
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    check_device(name, tensor, hidden)


def check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if type(tensor).__name__ == "DTensor":
        raise TypeError(f"{name} is a DTensor; pass its local tensor, or let logitless.patch handle the sharding")
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_complex():
        raise TypeError(f"{name} must be a dense, real tensor with data, got {tensor.dtype} on {tensor.device}")


def check_floats(name: str, tensor: Any) -> None:
    check_tensor(name, tensor)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def check_number(name: str, value: object, positive: bool = False) -> None:
    if not isinstance(value, (int, float)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (0 if positive else -math.inf) < value < math.inf:
        raise ValueError(f"{name} must be {'positive and ' if positive else ''}finite, got {value}")


def check_channels(name: str, tensor: Tensor) -> None:
    check_floats(name, tensor)
    if tensor.dim() == 0 or tensor.shape[-1] == 0:
        raise ValueError(f"{name} needs a last dimension that is not empty, got shape {list(tensor.shape)}")


def check_twin(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    check_companion(name, tensor, other.shape, other)
    if tensor.dtype != other.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but {other_name} is {other.dtype}")


def check_dtype(dtype: object) -> None:
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype!r}")
