"""Heads whose weight is a DTensor: tensor parallelism along the vocabulary, which is never gathered."""

import sys
from typing import Any

import torch

from logitless.hf.errors import Unsupported
from logitless.ops.head.types import Shard


def is_dtensor(value: Any) -> bool:
    # No DTensor exists before its module is imported, and builds without torch.distributed cannot import it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def require_split_by_vocabulary(weight: Any, bias: Any) -> None:
    """Refuse a DTensor weight that the fused op cannot take."""
    split = [placement for placement in weight.placements if not placement.is_replicate()]
    if len(split) > 1 or any(
        type(placement).__name__ != "Shard" or placement.dim not in (0, -2) for placement in split
    ):
        raise Unsupported(f"the head's weight is placed as {weight.placements}, not split once along the vocabulary")
    if bias is not None and (
        not is_dtensor(bias)
        or [each.is_replicate() for each in bias.placements] != [each.is_replicate() for each in weight.placements]
    ):
        raise Unsupported("the head's bias is not split as its weight is")


def shard_of(weight: Any) -> Shard | None:
    """Say which rows of the vocabulary this rank holds."""
    mesh, vocab = weight.device_mesh, weight.shape[0]
    for axis, placement in enumerate(weight.placements):
        if not placement.is_replicate():
            rows = -(-vocab // mesh.size(axis))  # DTensor splits as torch.chunk does.
            return Shard(mesh.get_group(axis), min(rows * mesh.get_local_rank(axis), vocab), vocab)
    return None


def whole(value: Any) -> torch.Tensor:
    """Gather `value` as a plain tensor. Its gradient must come back the same on every rank."""
    return value.full_tensor() if is_dtensor(value) else value


def replicated(value: torch.Tensor, like: Any) -> Any:
    """Make `value`, which is the same on every rank, a DTensor on the mesh of `like`."""
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(value, like.device_mesh, [Replicate()] * like.device_mesh.ndim, run_check=False)


def local_rows(matrix: torch.Tensor, weight: Any) -> torch.Tensor:
    """Take this rank's rows of a matrix that every rank holds whole. The backward pass gathers the rows' gradients."""
    return replicated(matrix, weight).redistribute(placements=weight.placements).to_local()
