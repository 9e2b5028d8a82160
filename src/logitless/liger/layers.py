"""Liger's layers. Their parameters have Liger's names, so checkpoints load either way."""

from typing import Any

import torch
from torch import Tensor, nn

from logitless.losses.checks import check_choice
from logitless.ops.layers.glu import geglu, swiglu
from logitless.ops.layers.rms_norm import rms_norm
from logitless.ops.layers.rope import rope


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
        check_choice("casting_mode", casting_mode, ("llama", "gemma", "none"))
        check_choice("init_fn", init_fn, ("ones", "zeros"))
        self.weight = nn.Parameter(getattr(torch, init_fn)(hidden_size)) if elementwise_affine else None
        self.variance_epsilon, self.offset, self.elementwise_affine = eps, offset, elementwise_affine
        self.casting_mode, self.in_place, self.row_mode = casting_mode, in_place, row_mode

    def forward(self, hidden_states: Tensor) -> Tensor:
        offset = 0.0 if self.weight is None else self.offset  # It is the weight's, and goes with it.
        return rms_norm(hidden_states, self.weight, eps=self.variance_epsilon, offset=offset)

    def extra_repr(self) -> str:
        size = None if self.weight is None else tuple(self.weight.shape)
        return f"{size}, eps={self.variance_epsilon}, offset={self.offset}"


class _GatedMLP(nn.Module):
    def __init__(self, config: Any, width: int) -> None:
        super().__init__()
        if getattr(config, "mlp_bias", False):
            raise ValueError(f"{type(self).__name__} has no biases, and would ignore the config's mlp_bias=True")
        self.config, self.hidden_size, self.intermediate_size = config, config.hidden_size, width
        self.gate_proj, self.up_proj = (nn.Linear(config.hidden_size, width, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(width, config.hidden_size, bias=False)


class LigerSwiGLUMLP(_GatedMLP):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        check_choice("config.hidden_act", config.hidden_act, ("silu", "swish"))
        super().__init__(config, config.intermediate_size if intermediate_size is None else intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


class LigerGEGLUMLP(_GatedMLP):
    """With GELU's tanh approximation, whichever activation the config names."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(geglu(self.gate_proj(x), self.up_proj(x), approximate="tanh"))


def liger_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotates the first `rotary_dim` entries of each head, by default as many as `cos` is wide.

    `cos` and `sin` already belong to the positions, so `position_ids` is unused, as in Liger and transformers.
    """
    width = min(cos.shape[-1], q.shape[-1]) if rotary_dim is None else rotary_dim
    if width % 2 or not 0 < width <= min(q.shape[-1], 2 * cos.shape[-1]):
        raise ValueError(f"cannot rotate {width} entries of heads of {q.shape[-1]} with a cos of {cos.shape[-1]}")
    cos, sin = (_table(each, unsqueeze_dim, width, rotary_dim is not None) for each in (cos, sin))
    return rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)


def _table(table: Tensor, heads_axis: int, width: int, halved: bool) -> Tensor:
    """`[batch, length, width]`. Beside a `rotary_dim` only its first half counts, since it may have no second."""
    table = table[None] if table.ndim == 2 else table.squeeze(heads_axis) if table.ndim == 4 else table
    return table[..., : width // 2].tile(2) if halved or table.shape[-1] != width else table
