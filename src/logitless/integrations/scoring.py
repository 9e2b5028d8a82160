"""What the trainers for reinforcement learning share: they ask a patched model for each next token's scores."""

import dataclasses

import torch
from torch import Tensor, nn

from logitless.hf.head.call import next_tokens
from logitless.hf.patching import patch_with
from logitless.hf.state import state_of
from logitless.ops.checks import IGNORE_INDEX


def next_real_tokens(ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Return each position's next token [rows, length], ignored where either of the two is padding."""
    if attention_mask is None:
        return next_tokens(ids.long(), IGNORE_INDEX)
    following = next_tokens(torch.where(attention_mask != 0, ids.long(), IGNORE_INDEX), IGNORE_INDEX)
    return torch.where(attention_mask != 0, following, IGNORE_INDEX)


def keep_own_attention(patched: nn.Module, scheme: str) -> None:
    """Turn unpadding off where attention spans several ranks. Ours would see only this rank's part of a sequence."""
    state = state_of(patched)
    if state.options.unpad or state.options.graphs:
        raise ValueError(f"unpad=True and graphs=True cannot be combined with {scheme}")
    if state.options.unpads:
        patch_with(patched, dataclasses.replace(state.options, unpad=False)).note(f"unpad is off under {scheme}")
