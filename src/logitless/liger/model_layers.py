"""Liger's layers for particular models: the common ones, with those models' constructors and parameter names."""

from typing import Any

from torch import Tensor, nn

from logitless.liger.layer_calls import times
from logitless.liger.layers import GatedMLP, LigerGEGLUMLP, LigerRMSNorm, LigerSwiGLUMLP, require_no_bias, require_silu
from logitless.losses.checks import check_choice
from logitless.ops.layers.glu import swiglu


class LigerRMSNormForGemma(LigerRMSNorm):
    """Scales by `1 + weight`."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 1.0,
        casting_mode: str = "gemma",
        init_fn: str = "zeros",
        in_place: bool = False,
        row_mode: bool | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place, row_mode)


class LigerRMSNormForGemma3(LigerRMSNorm):
    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        offset: float = 1.0,
        casting_mode: str = "gemma",
        init_fn: str = "zeros",
        in_place: bool = False,
    ) -> None:
        super().__init__(dim, eps, offset, casting_mode, init_fn, in_place)


class LigerRMSNormForGemma4(LigerRMSNorm):
    """Scales by the weight alone, and has none without `with_scale`."""

    def __init__(
        self,
        dim: int | None = None,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "gemma",
        init_fn: str = "ones",
        in_place: bool = False,
        with_scale: bool = True,
    ) -> None:
        if with_scale and dim is None:
            raise ValueError("with_scale=True needs a dim, not None")
        super().__init__(dim or 0, eps, offset, casting_mode, init_fn, in_place, elementwise_affine=with_scale)
        self.with_scale = with_scale


# In Liger these differ from their twins only in whether they overwrite the gradient, which nothing here does.
LigerRMSNormForGemma2 = LigerRMSNormForQwen3Next = LigerRMSNormForMuseGlimmerTextCentered = LigerRMSNormForGemma
LigerRMSNormForMuseGlimmer = LigerRMSNormForGemma4
LigerRMSNormForOlmo2 = LigerRMSNormForGlm4 = LigerRMSNorm
LigerQwen3MoeSwiGLUMLP = LigerMLP = LigerSwiGLUMLP


class LigerHunyuanV1SwiGLUMLP(LigerSwiGLUMLP):
    def __init__(self, config: Any, layer_idx: int | None = None, is_shared_mlp: bool = False) -> None:
        super().__init__(config)
        self.layer_idx = layer_idx


class LigerSwiGLUMLPForMuseGlimmer(LigerSwiGLUMLP):
    def __init__(self, config: Any) -> None:
        activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
        check_choice("config.hidden_activation", activation, ("silu", "swish"))
        GatedMLP.__init__(self, config, config.intermediate_size)


class LigerGEGLUMLPForGemma4(LigerGEGLUMLP):
    """Twice as wide in the last layers, which share keys and values, if the config says so."""

    def __init__(self, config: Any, layer_idx: int | None = None) -> None:
        shared = getattr(config, "num_kv_shared_layers", 0) if getattr(config, "use_double_wide_mlp", False) else 0
        is_wide = layer_idx is not None and shared > 0 and layer_idx >= config.num_hidden_layers - shared
        GatedMLP.__init__(self, config, config.intermediate_size * (2 if is_wide else 1))


class LigerFalconH1SwiGLUMLP(GatedMLP):
    def __init__(self, config: Any) -> None:
        require_silu(config)
        super().__init__(config, config.intermediate_size, getattr(config, "mlp_bias", False))
        self.gate_multiplier, self.down_multiplier = map(float, config.mlp_multipliers)

    def forward(self, x: Tensor) -> Tensor:
        product = swiglu(times(self.gate_proj(x), self.gate_multiplier), self.up_proj(x))
        return times(self.down_proj(product), self.down_multiplier)


LigerFalconH1MLP = LigerFalconH1SwiGLUMLP


class LigerPhi3SwiGLUMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        require_silu(config)
        require_no_bias(self, config)
        self.config, self.hidden_size, self.intermediate_size = config, config.hidden_size, config.intermediate_size
        self.gate_up_proj = nn.Linear(self.hidden_size, 2 * self.intermediate_size, bias=False)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_up_proj(x)))


class LigerBlockSparseTop2MLP(nn.Module):
    """One of Mixtral's experts: `w1` is the gate, `w3` up and `w2` down."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        require_silu(config)
        self.hidden_dim, self.ffn_dim = sizes = config.hidden_size, config.intermediate_size
        self.w1, self.w2, self.w3 = (nn.Linear(*each, bias=False) for each in (sizes, sizes[::-1], sizes))

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(swiglu(self.w1(x), self.w3(x)))
