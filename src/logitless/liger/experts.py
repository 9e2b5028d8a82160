"""Liger's experts, over `experts`."""

from typing import Any

import torch
from torch import Tensor, nn

from logitless.liger.layers import require_silu
from logitless.ops.layers.experts.mixture import experts


class LigerExperts(nn.Module):
    """All of a layer's SwiGLU experts, stacked as transformers 5 stacks them. The weights start uninitialised."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        require_silu(config)
        self.num_experts = _first_of(config, "num_experts", "num_local_experts", "n_routed_experts")
        self.hidden_dim = config.hidden_size
        self.intermediate_dim = _first_of(config, "moe_intermediate_size", "intermediate_size")
        self.gate_up_proj = nn.Parameter(torch.empty(self.num_experts, 2 * self.intermediate_dim, self.hidden_dim))
        self.down_proj = nn.Parameter(torch.empty(self.num_experts, self.hidden_dim, self.intermediate_dim))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return LigerFusedMoEFunction.apply(hidden_states, self.gate_up_proj, self.down_proj, top_k_index, top_k_weights)


class LigerFusedMoEFunction:
    @staticmethod
    def apply(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Mix the experts of each token of x [..., hidden]. The choices may be [..., top_k] or [tokens, top_k]."""
        chosen, weights = (each.reshape(*x.shape[:-1], each.shape[-1]) for each in (top_k_index, top_k_weights))
        return experts(x, chosen, weights, gate_up_proj, down_proj)


def _first_of(config: Any, *names: str) -> int:
    if (name := next((each for each in names if hasattr(config, each)), None)) is None:
        raise ValueError(f"the config has none of {', '.join(names)}")
    return getattr(config, name)
