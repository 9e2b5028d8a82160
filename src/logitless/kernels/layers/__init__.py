"""Kernels of the decoder's layers. A kernel's module imports Triton, so it is loaded when an op first names it."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["dropout", "experts", "experts_matmul", "four_bit", "fp8", "gated_norm", "glu", "lora", "rms_norm", "rope"]

if TYPE_CHECKING:
    from logitless.kernels.layers import (
        dropout,
        experts,
        experts_matmul,
        four_bit,
        fp8,
        gated_norm,
        glu,
        lora,
        rms_norm,
        rope,
    )


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
