"""The fused head inside Hugging Face models: the only part of the package that knows about models.

Sharding engines, offload hooks and adapters all act when a module is called. So a patched model keeps its own forward,
and the fused op runs inside the call of the head's innermost linear, where the weight is whole. In place of logits the
head returns the *link*, a `[..., 1]` tensor from the same autograd node as the loss. Engines hook the link as they
would hook logits, and the model's loss function, which is ours, ties the loss to it.
"""

from logitless.hf.head.outputs import LogitsSkippedError
from logitless.hf.patching import patch, unpatch
from logitless.hf.report import FallbackWarning, Report, UnsupportedModelError
from logitless.hf.scores import TokenScores, token_scores

__all__ = [
    "FallbackWarning",
    "LogitsSkippedError",
    "Report",
    "TokenScores",
    "UnsupportedModelError",
    "patch",
    "token_scores",
    "unpatch",
]
