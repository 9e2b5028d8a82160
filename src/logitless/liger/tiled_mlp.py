"""Liger's tiled MLPs, over `tiled_mlp`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from logitless.liger.layers import LigerGEGLUMLP, LigerSwiGLUMLP
from logitless.losses.checks import check_choice
from logitless.ops.layers.tiled_mlp import tiled_mlp

Forward = Callable[[Any, Tensor], Tensor]


def apply_tiled_mlp(
    fn: Forward,
    mlp_module: nn.Module,
    x: Tensor,
    num_shards: int | None = None,
    compute_params: Sequence[nn.Parameter] | None = None,
) -> Tensor:
    """Compute `fn(mlp_module, x)` in tiles of `x` [..., length, hidden], by default of `hidden` positions each."""
    tiles = math.ceil(x.shape[-2] / x.shape[-1]) if num_shards is None else num_shards
    return tiled_mlp(functools.partial(fn, mlp_module), x, tiles=max(1, tiles))


class LigerTiledMLPFunction:
    @staticmethod
    def apply(
        fn: Forward, mlp_module: nn.Module, x: Tensor, shards: int, compute_params: Sequence[nn.Parameter] | None = None
    ) -> Tensor:
        return apply_tiled_mlp(fn, mlp_module, x, shards)


class LigerTiledSwiGLUMLP(LigerSwiGLUMLP):
    def __init__(self, config: Any, num_shards: int | None = None) -> None:
        super().__init__(config)
        self.num_shards = num_shards

    def forward(self, x: Tensor) -> Tensor:
        return apply_tiled_mlp(LigerSwiGLUMLP.forward, self, x, self.num_shards)


class LigerTiledGEGLUMLP(LigerGEGLUMLP):
    def __init__(self, config: Any, num_shards: int | None = None) -> None:
        check_choice(
            "config.hidden_act", getattr(config, "hidden_act", "gelu"), ("gelu", "gelu_new", "gelu_pytorch_tanh")
        )
        super().__init__(config)
        self.num_shards = num_shards

    def forward(self, x: Tensor) -> Tensor:
        return apply_tiled_mlp(LigerGEGLUMLP.forward, self, x, self.num_shards)
