"""Liger's layers as functions and as `Function.apply`. A `Function` has no more: the autograd node is the op's."""

import torch.nn.functional as F
from torch import Tensor

from logitless.losses.checks import check_choice
from logitless.ops.layers.glu import geglu, swiglu
from logitless.ops.layers.rms_norm import rms_norm

CASTING_MODES = ("llama", "gemma", "none")


def liger_rms_norm(
    X: Tensor, W: Tensor | None, eps: float, offset: float = 0.0, casting_mode: str = "llama", in_place: bool = True
) -> Tensor:
    check_choice("casting_mode", casting_mode, CASTING_MODES)
    return rms_norm(X, W, eps=eps, offset=0.0 if W is None else offset)  # The offset is the weight's.


def liger_fused_add_rms_norm(
    X: Tensor,
    R: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str = "llama",
    in_place: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the norm of `X + R`, and that sum."""
    check_choice("casting_mode", casting_mode, CASTING_MODES)
    return rms_norm(X, W, residual=R, eps=eps, offset=0.0 if W is None else offset)


def liger_swiglu(a: Tensor, b: Tensor) -> Tensor:
    return swiglu(a, b)


def liger_geglu(a: Tensor, b: Tensor) -> Tensor:
    return geglu(a, b, approximate="tanh")


def times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


class LigerRMSNormFunction:
    @staticmethod
    def apply(
        X: Tensor,
        W: Tensor | None,
        eps: float,
        offset: float = 0.0,
        casting_mode: str = "llama",
        in_place: bool = True,
        row_mode: bool | None = None,
    ) -> Tensor:
        return liger_rms_norm(X, W, eps, offset, casting_mode)


class LigerFusedAddRMSNormFunction:
    apply = staticmethod(liger_fused_add_rms_norm)


class LigerGELUMulFunction:
    apply = staticmethod(liger_geglu)


class LigerSiLUMulFunction:
    @staticmethod
    def apply(a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
        return times(swiglu(times(a, gate_multiplier), b), down_multiplier)


class LigerFusedGateUpSiLUMulFunction:
    @staticmethod
    def apply(y: Tensor, in_place: bool = False) -> Tensor:
        """Gate the second half of `y` [..., 2 * width] by its first."""
        return swiglu(y)


class LigerMLPFunction:
    @staticmethod
    def apply(
        input: Tensor,
        gate_weight: Tensor,
        up_weight: Tensor,
        down_weight: Tensor,
        gate_multiplier: float = 1.0,
        down_multiplier: float = 1.0,
    ) -> Tensor:
        product = swiglu(times(F.linear(input, gate_weight), gate_multiplier), F.linear(input, up_weight))
        return times(F.linear(product, down_weight), down_multiplier)
