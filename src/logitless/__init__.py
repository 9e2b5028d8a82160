"""Train language models without building the `[tokens, vocabulary]` logits."""

import importlib
from typing import TYPE_CHECKING, Any

from logitless import losses, migration
from logitless.ops.head.cross_entropy import cross_entropy, linear_cross_entropy
from logitless.ops.head.divergence import linear_divergence
from logitless.ops.head.log_probs import Scores, linear_log_probs
from logitless.ops.layers.experts.mixture import experts
from logitless.ops.layers.glu import geglu, swiglu
from logitless.ops.layers.rms_norm import rms_norm
from logitless.ops.layers.rope import rope
from logitless.ops.layers.tiled_mlp import tiled_mlp

if TYPE_CHECKING:
    from logitless.hf import (
        Report,
        TokenScores,
        UnsupportedModelError,
        dequantize_experts,
        nf4_config,
        patch,
        quantize_experts,
        token_scores,
        unpatch,
    )

__all__ = [
    "Report",
    "Scores",
    "TokenScores",
    "UnsupportedModelError",
    "cross_entropy",
    "dequantize_experts",
    "experts",
    "geglu",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "losses",
    "nf4_config",
    "patch",
    "quantize_experts",
    "rms_norm",
    "rope",
    "swiglu",
    "tiled_mlp",
    "token_scores",
    "unpatch",
]

migration.install()


def __getattr__(name: str) -> Any:
    """Import the names that need transformers, which `import logitless` must neither require nor wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'logitless' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module("logitless.hf"), name)
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        raise ImportError(f"logitless.{name} needs transformers: pip install transformers") from error
