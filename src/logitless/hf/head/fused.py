"""The fused op in place of the head's innermost linear. This runs inside that module's own call."""

from typing import Any

import torch
from torch import nn

from logitless.hf.head import sharding
from logitless.hf.head.call import Call, version
from logitless.hf.head.transform import WAY_OUT, link_values
from logitless.ops.head.types import Head


def linear_forward(module: nn.Linear, call: Call, hidden: torch.Tensor) -> torch.Tensor | None:
    return fuse(call, module, hidden, module.weight)


def fuse(call: Call, linear: Any, hidden: torch.Tensor, weight: Any) -> torch.Tensor | None:
    """Answer the call's request and return the link, or decline the call and return None."""
    if call.result is not None:
        raise RuntimeError(f"logitless: the head ran twice in one forward. {WAY_OUT}")
    reason = _obstacle(call, linear, hidden, weight)
    if reason is not None:
        call.decline(reason)
        return None
    assert call.targets is not None
    head = _head(call, hidden, weight, linear.bias)
    device = head.hidden.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else weight.dtype
    call.sent = call.report.count_fused_call(link_values(call.aligned.numel(), device, dtype))
    fp8 = call.report.precision == "fp8"
    call.result = call.request.answer(head, call.targets, call.sent.view(*hidden.shape[:-1], 1), fp8)
    call.report.record_route(call.result.route)
    link = call.result.placeholder
    assert link is not None
    call.link_version = version(link)
    if not torch.compiler.is_compiling():
        call.link_node = link.grad_fn
    return sharding.replicated(link, hidden) if sharding.is_dtensor(hidden) else link


def _obstacle(call: Call, linear: Any, hidden: torch.Tensor, weight: Any) -> str | None:
    if hidden.shape[:-1].numel() != call.aligned.numel():
        return "the head is not given one position for each label"
    if call.low_rank is not None and call.low_rank[1].shape[0] != weight.shape[0]:
        return "the head's LoRA gives only a part of the vocabulary"
    if sharding.is_dtensor(weight):
        return sharding.obstacle(weight, linear.bias)
    # Quantisation libraries leave an nn.Linear in place and give it a tensor subclass, with arithmetic of its own.
    if type(weight) not in (nn.Parameter, torch.Tensor) or not weight.is_floating_point():
        return f"the head's weight is a {type(weight).__name__} of {weight.dtype}"
    if weight.shape != (linear.out_features, linear.in_features) or linear.__dict__.get("_hf_tp_plan"):
        return "the head's weight is a plain shard of the whole"
    return None


def _head(call: Call, hidden: torch.Tensor, weight: Any, bias: Any) -> Head:
    shape, shard, low_rank = call.aligned.shape, None, call.low_rank
    if sharding.is_dtensor(weight):
        shard = sharding.shard_of(weight)
        if low_rank is not None:
            low_rank = low_rank[0], sharding.local_rows(low_rank[1], weight)
        weight, bias = weight.to_local(), None if bias is None else bias.to_local()
    if low_rank is not None:
        low_rank = low_rank[0].reshape(*shape, -1), low_rank[1]
    hidden = sharding.whole(hidden).reshape(*shape, hidden.shape[-1])
    tail = call.tail
    return Head(
        hidden, weight, bias, lora=low_rank, scale=tail.scale, softcap=tail.softcap, width=tail.width, shard=shard
    )
