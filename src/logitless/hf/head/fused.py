"""The fused op in place of the head's modules. Each function runs inside its module's own call.

Each returns the placeholder logits, or None to have the module's own forward run, or raises `Unsupported`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat.modules import is_plain_shard
from logitless.hf import peft
from logitless.hf.errors import Unsupported
from logitless.hf.head import sharding
from logitless.hf.head.call import Call, version
from logitless.hf.head.transform import WAY_OUT, placeholder_values
from logitless.ops.backend import autocast_dtype
from logitless.ops.head.types import Head


def linear_forward(module: nn.Linear, call: Call, hidden: Tensor) -> Tensor:
    _require_one_position_a_label(call, hidden)  # First, since reading a parametrized weight may advance its state.
    return _fuse(call, module, hidden, module.weight)


def lora_forward(layer: Any, call: Call, hidden: Tensor) -> Tensor | None:
    """Make LoRA a low-rank term of the fused op. Each factor comes from its own module's call."""
    if not (names := peft.active_adapters(layer)):
        return None
    _require_one_position_a_label(call, hidden)
    scales, xas, bs = [peft.scale(layer, name) for name in names], [], []
    for name, scale in zip(names, scales, strict=True):
        xa = sharding.whole(peft.call_a(layer, name, hidden))
        xas.append(xa * scale)
        bs.append(sharding.whole(peft.call_b(layer, name, xa)).T)
    call.lora = (xas[0], bs[0]) if len(names) == 1 else (torch.cat(xas, -1), torch.cat(bs, -1))
    output = layer.base_layer(hidden)
    call.lora = None
    # If the linear declined, `output` is its logits without the adapter, and PEFT's own forward starts again.
    return None if call.result is None else output


def trainable_tokens_forward(layer: Any, call: Call, hidden: Tensor) -> Tensor | None:
    """This layer never calls the linear inside it: it builds a weight with the trained rows, and projects."""
    if not (names := peft.active_adapters(layer, "trainable_tokens_delta")):
        return None
    _require_one_position_a_label(call, hidden)
    return _fuse(call, layer.base_layer, hidden, peft.weight_with_tokens(layer, names))


def _fuse(call: Call, linear: Any, hidden: Tensor, weight: Any) -> Tensor:
    _require_plain_weight(call, linear, weight)
    assert call.targets is not None
    head = _head(call, hidden, weight, linear.bias)
    device, count = head.hidden.device, call.aligned.numel()
    dtype = autocast_dtype(device) or weight.dtype
    call.sent = call.report.count_fused_call(placeholder_values(count, device, dtype), len(weight) * dtype.itemsize)
    fp8 = call.report.precision != "exact"
    call.result = call.request.answer(head, call.targets, call.sent.view(*hidden.shape[:-1], 1), fp8)
    call.report.record_route(call.result.route)
    placeholder = call.result.placeholder
    assert placeholder is not None
    call.sent_version = version(placeholder)
    if not torch.compiler.is_compiling():
        call.sent_node = placeholder.grad_fn
    return sharding.replicated(placeholder, hidden) if sharding.is_dtensor(hidden) else placeholder


def _require_one_position_a_label(call: Call, hidden: Tensor) -> None:
    if call.result is not None:
        raise RuntimeError(f"logitless: the head ran twice in one forward. {WAY_OUT}")
    if hidden.shape[:-1].numel() != call.aligned.numel():
        raise Unsupported("the head is not given one position for each label")


def _require_plain_weight(call: Call, linear: Any, weight: Any) -> None:
    if call.lora is not None and call.lora[1].shape[0] != weight.shape[0]:
        raise Unsupported("the head's LoRA gives only a part of the vocabulary")
    if sharding.is_dtensor(weight):
        sharding.require_split_by_vocabulary(weight, linear.bias)
    # Quantisation libraries leave an nn.Linear in place and give it a tensor subclass, with arithmetic of its own.
    elif type(weight) not in (nn.Parameter, Tensor) or not weight.is_floating_point():
        reason = f"the head's weight is a {type(weight).__name__} of {weight.dtype}"
        raise Unsupported(reason, "leave the head out of the quantisation")
    # Sorted, since under `ensure_weight_tying` PEFT makes a head whose two sizes are swapped.
    elif sorted(weight.shape) != sorted((linear.out_features, linear.in_features)) or is_plain_shard(linear):
        raise Unsupported("the head's weight is a plain shard of the whole")


def _head(call: Call, hidden: Tensor, weight: Any, bias: Any) -> Head:
    shape, shard, lora = call.aligned.shape, None, call.lora
    if sharding.is_dtensor(weight):
        shard = sharding.shard_of(weight)
        if lora is not None:
            lora = lora[0], sharding.local_rows(lora[1], weight)
        weight, bias = weight.to_local(), None if bias is None else bias.to_local()
    if lora is not None:
        lora = lora[0].reshape(*shape, -1), lora[1]
    hidden = sharding.whole(hidden).reshape(*shape, hidden.shape[-1])
    scale, softcap, width = call.transform.scale, call.transform.softcap, call.transform.width
    return Head(hidden, weight, bias, lora=lora, scale=scale, softcap=softcap, width=width, shard=shard)
