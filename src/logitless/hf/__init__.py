"""Patching Hugging Face models: the only part of the package that knows about models."""

from logitless.hf.errors import FallbackWarning, UnsupportedModelError
from logitless.hf.head.outputs import LogitsSkippedError
from logitless.hf.layers.experts.loading import dequantize_experts, nf4_config, quantize_experts
from logitless.hf.patching import patch, restore_model, unpatch
from logitless.hf.report import Report
from logitless.hf.scores import TokenScores, token_scores

__all__ = [
    "FallbackWarning",
    "LogitsSkippedError",
    "Report",
    "TokenScores",
    "UnsupportedModelError",
    "dequantize_experts",
    "nf4_config",
    "patch",
    "quantize_experts",
    "restore_model",
    "token_scores",
    "unpatch",
]

# A pickled model names these two, and must go on opening wherever their files move.
Report.__module__ = restore_model.__module__ = __name__
