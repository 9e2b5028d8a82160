"""Liger Kernel's names, with its arguments and return values, over this package's ops. Liger need not be installed.

Whatever came from `liger_kernel.transformers`, `liger_kernel.chunked_loss` or `liger_kernel.ops` comes from here.
"""

import importlib
from typing import Any

from logitless.liger.cross_entropy import (
    CrossEntropyOutput,
    LigerCrossEntropyLoss,
    LigerFusedLinearCrossEntropyFunction,
    LigerFusedLinearCrossEntropyLoss,
)
from logitless.liger.distillation import LigerFusedLinearJSDLoss
from logitless.liger.grpo import LigerFusedLinearGRPOLoss
from logitless.liger.layers import LigerGEGLUMLP, LigerRMSNorm, LigerSwiGLUMLP, liger_rotary_pos_emb
from logitless.liger.preference import (
    LigerFusedLinearCPOLoss,
    LigerFusedLinearDPOLoss,
    LigerFusedLinearKTOLoss,
    LigerFusedLinearORPOLoss,
    LigerFusedLinearSimPOLoss,
)

__all__ = [
    "CrossEntropyOutput",
    "LigerCrossEntropyLoss",
    "LigerFusedLinearCPOLoss",
    "LigerFusedLinearCrossEntropyFunction",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearDPOLoss",
    "LigerFusedLinearGRPOLoss",
    "LigerFusedLinearJSDLoss",
    "LigerFusedLinearKTOLoss",
    "LigerFusedLinearORPOLoss",
    "LigerFusedLinearSimPOLoss",
    "LigerGEGLUMLP",
    "LigerRMSNorm",
    "LigerSwiGLUMLP",
    "liger_rotary_pos_emb",
]

_APPLY = "apply_liger_kernel_to_"


def __getattr__(name: str) -> Any:
    """The names that need transformers, which the losses and layers do without."""
    if name in ("AutoLigerKernelForCausalLM", "_apply_liger_kernel", "_apply_liger_kernel_to_instance"):
        return getattr(importlib.import_module("logitless.liger.models"), name)
    if name.startswith(_APPLY):
        function = importlib.import_module("logitless.liger.models").function_for(name.removeprefix(_APPLY))
        if function is not None:
            return function
    raise AttributeError(f"module 'logitless.liger' has no attribute {name!r}")
