"""Refusing arguments that would broadcast, or divide, into a wrong loss."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor


def check_tokens(log_probs: Tensor, mask: Tensor) -> None:
    if not torch.is_tensor(log_probs) or not log_probs.is_floating_point():
        kind = getattr(log_probs, "dtype", type(log_probs).__name__)
        raise TypeError(f"log_probs must be a floating-point tensor, not {kind}")
    if log_probs.ndim != 2 or log_probs.shape[0] == 0:
        raise ValueError(f"log_probs must be [rows, tokens] with at least one row, not {tuple(log_probs.shape)}")
    check_shape("mask", mask, log_probs.shape)
    if mask.dtype != torch.bool and (odd := mask[(mask != 0) & (mask != 1)]).numel():
        raise ValueError(f"mask must hold only 0 and 1, not {odd[0].item()}")


def check_shape(name: str, value: Tensor, *shapes: tuple[int, ...]) -> None:
    if not torch.is_tensor(value):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.shape not in shapes:
        allowed = " or ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"{name} must have the shape {allowed}, not {tuple(value.shape)}")


def check_number(name: str, value: float, *, positive: bool = False, below: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= value < below or (positive and value == 0):
        raise ValueError(f"{name} must lie in {'(' if positive else '['}0, {below}), not {value!r}")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
