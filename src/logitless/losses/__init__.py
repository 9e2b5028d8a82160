"""Preference and policy objectives, in plain torch over per-token log-probs. No loss owns a projection.

Every loss takes `log_probs` and a `mask` of the tokens that count, both `[rows, tokens]`, and returns a scalar. The
paired losses take the chosen completions as the first half of the rows and the rejected ones as the second, so that
one forward scores both. Only `log_probs` gets a gradient.
"""

from logitless.losses.cpo import cpo
from logitless.losses.dft import dft
from logitless.losses.dpo import dpo
from logitless.losses.grpo import group_advantages, grpo
from logitless.losses.kto import kto, kto_baseline
from logitless.losses.orpo import orpo
from logitless.losses.sequences import sequence_log_probs
from logitless.losses.simpo import simpo

__all__ = [
    "cpo",
    "dft",
    "dpo",
    "group_advantages",
    "grpo",
    "kto",
    "kto_baseline",
    "orpo",
    "sequence_log_probs",
    "simpo",
]
