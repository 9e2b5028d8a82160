"""Any function of single tokens, such as an MLP, on one tile of tokens at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from logitless.compat.deepspeed import gathering_groups
from logitless.ops import checks

TILE_TOKENS = 8192


def tiled_mlp(mlp: Callable[[Tensor], Any], x: Tensor, *, tiles: int | None = None) -> Any:
    """Return `mlp(x)`, for x `[..., length, hidden]`, and keep nothing but x for the backward pass.

    The length is cut into `tiles` parts, by default of at most 8,192 tokens in all rows together. Each is computed
    again when its gradient arrives. Autograd adds up the tiles' gradients, so a weight's hooks run once. `mlp` must
    treat each token by itself, and return a tensor or a tuple of tensors with a row for each token. Under ZeRO-3,
    where each call of `mlp` gathers weights, all ranks take the most tiles that any of them wants.
    """
    checks.check_channels("x", x)
    if x.dim() < 2:
        raise ValueError(f"x must be [..., length, hidden], got {[*x.shape]}")
    if tiles is not None and (type(tiles) is not int or tiles < 1):
        raise ValueError(f"tiles must be a whole number from 1 on, or None, got {tiles!r}")
    wanted = tiles or max(1, min(x.shape[-2], -(-x.shape[:-1].numel() // TILE_TOKENS)))
    parts = x.tensor_split(_same_on_all_ranks(wanted, mlp, x.device), -2)  # Some may be empty.
    outputs = [checkpoint(mlp, each, use_reentrant=False) if torch.is_grad_enabled() else mlp(each) for each in parts]
    if not isinstance(outputs[0], tuple):
        return _joined(outputs, parts)
    return tuple(_joined(each, parts) for each in zip(*outputs, strict=True))


def _same_on_all_ranks(tiles: int, mlp: Any, device: torch.device) -> int:
    """`mlp` may be a module, its method, or a partial function of it."""
    owners = [mlp, getattr(mlp, "__self__", None), *getattr(mlp, "args", ())]
    parameters = (each for owner in owners if isinstance(owner, nn.Module) for each in owner.parameters())
    for group in gathering_groups(parameters):
        most = torch.tensor(tiles, device=device)
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX, group)
        tiles = int(most)
    return tiles


def _joined(outputs: Sequence[Any], parts: Sequence[Tensor]) -> Tensor | None:
    """Join one output's tiles. They are `[..., length, *rest]`, or `[tokens, *rest]` as a router's scores are."""
    if outputs[0] is None:
        return None
    axis, pairs = parts[0].dim() - 2, list(zip(outputs, (each.shape[:-1] for each in parts), strict=True))
    if all(torch.is_tensor(each) and each.shape[: axis + 1] == tokens for each, tokens in pairs):
        return torch.cat(list(outputs), axis)
    if all(torch.is_tensor(each) and each.shape[:1] == (tokens.numel(),) for each, tokens in pairs):
        return torch.cat([each.unflatten(0, tokens) for each, tokens in pairs], axis).flatten(0, axis)
    found = [*outputs[0].shape] if torch.is_tensor(outputs[0]) else type(outputs[0]).__name__
    raise ValueError(f"mlp must return a row for each token, and for a tile of {[*parts[0].shape]} returned {found}")
