"""Liger's layers for which torch has a kernel of its own, under Liger's arguments and parameter names."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from logitless.liger.base import require_default_backend
from logitless.liger.layers import norm_weight
from logitless.ops.backend import upcast


def liger_layer_norm(X: Tensor, W: Tensor, B: Tensor, eps: float) -> Tensor:
    """Normalise the last axis. The result has X's dtype, as in Liger, also under autocast and with fp32 weights."""
    dtype = torch.promote_types(X.dtype, W.dtype)
    with torch.autocast(X.device.type, enabled=False):
        return F.layer_norm(X.to(dtype), X.shape[-1:], W.to(dtype), B.to(dtype), eps).to(X.dtype)


def liger_group_norm(
    X: Tensor,
    affine_scaling_weight: Tensor,
    affine_shifting_bias: Tensor,
    num_channels: int,
    num_groups: int,
    eps: float,
) -> Tensor:
    if X.ndim < 2 or X.shape[1] != num_channels:
        raise ValueError(f"X must have shape [batch, {num_channels}, ...], got {list(X.shape)}")
    # In fp32, since torch's kernel would round the mean to X's dtype before it subtracts it.
    x = upcast(X)
    return F.group_norm(x, num_groups, affine_scaling_weight.to(x), affine_shifting_bias.to(x), eps).to(X.dtype)


def liger_softmax(x: Tensor) -> Tensor:
    return x.softmax(-1, x.dtype)


def liger_relu_squared(x: Tensor) -> Tensor:
    return x.relu().square().to(x.dtype)


def _bias(size: int, is_random: bool) -> nn.Parameter:
    """Liger's norms always train a bias. Their `bias` argument chooses only how it starts."""
    return nn.Parameter(torch.randn(size) if is_random else torch.zeros(size))


class LigerLayerNorm(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
        impl: None = None,
        mode: None = None,
        backend: None = None,
    ) -> None:
        super().__init__()
        require_default_backend(impl=impl, mode=mode, backend=backend)
        self.hidden_size, self.eps, self.variance_epsilon = hidden_size, eps, eps
        self.weight, self.bias = norm_weight(hidden_size, init_fn), _bias(hidden_size, bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_layer_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)


class LigerGroupNorm(nn.Module):
    def __init__(
        self, num_channels: int, num_groups: int, eps: float = 1e-6, bias: bool = False, init_fn: str = "ones"
    ) -> None:
        super().__init__()
        if num_channels % num_groups:
            raise ValueError(f"num_groups={num_groups} does not divide num_channels={num_channels}")
        self.num_channels, self.num_groups, self.eps, self.variance_epsilon = num_channels, num_groups, eps, eps
        self.weight, self.bias = norm_weight(num_channels, init_fn), _bias(num_channels, bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        sizes = self.num_channels, self.num_groups
        return liger_group_norm(hidden_states, self.weight, self.bias, *sizes, self.variance_epsilon)


class LigerSoftmax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return liger_softmax(x)


class LigerReLUSquared(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return liger_relu_squared(x)


class LigerEmbedding(nn.Embedding):
    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx)

    def forward(self, indices: Tensor) -> Tensor:
        """Unlike torch's, it gives 0 for padding whatever that row of the weight holds."""
        rows = super().forward(indices)
        return rows if self.padding_idx is None else rows.masked_fill((indices == self.padding_idx)[..., None], 0)


class LigerLayerNormFunction:
    apply = staticmethod(liger_layer_norm)


class LigerGroupNormFunction:
    apply = staticmethod(liger_group_norm)


class LigerSoftmaxFunction:
    apply = staticmethod(liger_softmax)


class LigerReLUSquaredFunction:
    apply = staticmethod(liger_relu_squared)


class LigerEmbeddingFunction:
    @staticmethod
    def apply(embeddings: Tensor, indices: Tensor) -> Tensor:
        return F.embedding(indices, embeddings)
