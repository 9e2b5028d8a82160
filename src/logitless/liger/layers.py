"""Liger's common layers. Their parameters have Liger's names, so checkpoints load either way."""

from typing import Any

import torch
from torch import Tensor, nn

from logitless.liger.layer_calls import CASTING_MODES, liger_fused_add_rms_norm, liger_rms_norm
from logitless.losses.checks import check_choice
from logitless.ops.layers.glu import geglu, swiglu


def norm_weight(size: int, init_fn: str) -> nn.Parameter:
    check_choice("init_fn", init_fn, ("ones", "zeros"))
    return nn.Parameter(getattr(torch, init_fn)(size))


class LigerRMSNorm(nn.Module):
    """Computed in fp32 and rounded once, whatever the `casting_mode`."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = True,
        row_mode: bool | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__()
        check_choice("casting_mode", casting_mode, CASTING_MODES)
        self.weight = norm_weight(hidden_size, init_fn) if elementwise_affine else None
        self.variance_epsilon, self.offset, self.elementwise_affine = eps, offset, elementwise_affine
        self.casting_mode, self.in_place, self.row_mode = casting_mode, in_place, row_mode

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_rms_norm(hidden_states, self.weight, self.variance_epsilon, self.offset)

    def extra_repr(self) -> str:
        size = None if self.weight is None else tuple(self.weight.shape)
        return f"{size}, eps={self.variance_epsilon}, offset={self.offset}"


class LigerFusedAddRMSNorm(LigerRMSNorm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = False,
    ) -> None:
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place)

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return the norm of the sum, and the sum."""
        return liger_fused_add_rms_norm(hidden_states, residual, self.weight, self.variance_epsilon, self.offset)


def require_silu(config: Any) -> None:
    check_choice("config.hidden_act", getattr(config, "hidden_act", "silu"), ("silu", "swish"))


def require_no_bias(layer: nn.Module, config: Any) -> None:
    if getattr(config, "mlp_bias", False):
        raise ValueError(f"{type(layer).__name__} has no biases, and would ignore the config's mlp_bias=True")


class GatedMLP(nn.Module):
    """Holds the three projections. Without a `bias` argument the config must not ask for one."""

    def __init__(self, config: Any, width: int, bias: bool = False) -> None:
        super().__init__()
        if not bias:
            require_no_bias(self, config)
        self.config, self.hidden_size, self.intermediate_size = config, config.hidden_size, width
        self.gate_proj, self.up_proj = (nn.Linear(config.hidden_size, width, bias) for _ in range(2))
        self.down_proj = nn.Linear(width, config.hidden_size, bias)


class LigerSwiGLUMLP(GatedMLP):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        require_silu(config)
        super().__init__(config, config.intermediate_size if intermediate_size is None else intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


class LigerGEGLUMLP(GatedMLP):
    """With GELU's tanh approximation, whichever activation the config names."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(geglu(self.gate_proj(x), self.up_proj(x), approximate="tanh"))
