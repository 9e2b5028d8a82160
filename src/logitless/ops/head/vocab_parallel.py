"""Merging the statistics of ranks that each hold part of the vocabulary."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels.head.types import Stats
from logitless.ops.head.types import Shard


def merge(stats: Stats, shard: Shard) -> Stats:
    """Merge all ranks' statistics in one collective, whatever the labels hold. Every rank gets the same bits."""
    if stats.top_id is not None:
        stats = stats._replace(top_id=stats.top_id + shard.start)
    names = [name for name in Stats._fields if getattr(stats, name) is not None]
    # Even fp32 carries token ids exactly, up to 2**24, and the tensor is small.
    local = torch.stack([getattr(stats, name).to(hardware.widest_float(stats.shift.device)) for name in names])
    parts = [torch.empty_like(local) for _ in range(dist.get_world_size(shard.group))]
    dist.all_gather(parts, local, group=shard.group)
    ranks = dict(zip(names, torch.stack(parts, 1), strict=True))
    for name, value in _join(ranks).items():
        cast(Tensor, getattr(stats, name)).copy_(value)
    return stats


def _join(ranks: dict[str, Tensor]) -> dict[str, Tensor]:
    shift = ranks["shift"].amax(0)
    step = (ranks["shift"] - shift).clamp(min=-1000)
    decay = step.exp()
    joined = {"shift": shift, "target_logit": ranks["target_logit"].amax(0), "rest": (decay * ranks["rest"]).sum(0)}
    if "moment" in ranks:
        joined["moment"] = (decay * (ranks["moment"] + step * ranks["rest"])).sum(0)
    if "square" in ranks:
        joined["square"] = (decay.square() * ranks["square"]).sum(0)
    if "logit_sum" in ranks:
        joined["logit_sum"] = ranks["logit_sum"].sum(0)
    if "top" in ranks:
        joined["top"], rank = ranks["top"].max(0)
        joined["top_id"] = ranks["top_id"].gather(0, rank[None])[0]
    return joined


def fill_as_empty(stats: Any) -> None:
    """Fill in the statistics of a rank that holds no column."""
    for name, vector in stats._asdict().items():
        if vector is not None:
            vector.fill_(-torch.inf if name in ("shift", "target_logit", "top") else 0)
