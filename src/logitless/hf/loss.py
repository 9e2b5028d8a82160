"""A patched model's `loss_function`: it hands over the loss that the head has computed."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers.loss.loss_utils import ForCausalLMLoss

from logitless.hf import sharding
from logitless.hf.call import Call, local
from logitless.hf.probe import same_values
from logitless.hf.tail import WAY_OUT, tie


def loss_function(logits: Any, labels: Any, vocab_size: int, *args: Any, **kwargs: Any) -> torch.Tensor:
    call = local.call
    if call is None:
        return ForCausalLMLoss(logits, labels, vocab_size, *args, **kwargs)
    given = labels if kwargs.get("shift_labels") is None else kwargs["shift_labels"]
    if call.result is not None:
        if call.loss is not None or not _as_probed(call, given):
            raise RuntimeError(f"logitless: the forward gave its loss other labels than it was given. {WAY_OUT}")
        call.loss = _fused_loss(call, sharding.whole(logits))
    elif call.request.options.label_smoothing:
        call.loss = _smoothed_loss(call, logits)
    else:
        if _as_probed(call, given):
            kwargs["shift_labels"] = call.aligned.contiguous()
        call.loss = ForCausalLMLoss(logits, labels, vocab_size, *args, **kwargs)
    # Models add their auxiliary terms in place, and Trainer's smoothed loss must be left without them.
    return call.loss.clone() if call.request.options.label_smoothing else call.loss


def _as_probed(call: Call, labels: torch.Tensor) -> bool:
    """Whether these are the labels that the forward was given. Copies on another device cannot be told apart."""
    if torch.compiler.is_compiling() or labels.device != call.labels.device:
        return labels.numel() == call.labels.numel()
    return same_values(labels, call.labels)


def _fused_loss(call: Call, seen: torch.Tensor) -> torch.Tensor:
    assert call.result is not None and call.sent is not None
    if seen.numel() != call.sent.numel():
        raise RuntimeError(f"logitless: the loss got {tuple(seen.shape)}, which is not the head's output. {WAY_OUT}")
    # The first call waits for its check, since an optimiser that steps during the backward pass would not.
    wait = not seen.requires_grad or (not torch.compiler.is_compiling() and call.report.fused_calls == 1)
    loss = tie(call.result.value, call.sent, seen, call.tail, untouched=_untouched(call, seen), wait=wait)
    divisor = call.request.divisor
    return (loss.reshape(divisor.shape) if torch.is_tensor(divisor) and divisor.ndim else loss).to(seen.device)


def _untouched(call: Call, seen: torch.Tensor) -> bool:
    """Most models hand the head's output straight to the loss, and that shows without reading the device."""
    if call.link_version is None or call.tail.scale != 1 or call.tail.softcap is not None:
        return False
    assert call.result is not None and call.result.link is not None
    return same_values(seen, call.result.link) and call.result.link._version == call.link_version


def _smoothed_loss(call: Call, logits: torch.Tensor) -> torch.Tensor:
    """transformers' own loss has no label smoothing, and a call that builds logits must not lose it."""
    aligned, divisor = call.aligned.flatten().to(logits.device), call.request.divisor
    total = F.cross_entropy(
        logits.float().flatten(0, -2),
        aligned,
        ignore_index=call.ignore_index,
        reduction="sum",
        label_smoothing=call.request.options.label_smoothing,
    )
    if divisor is None:
        divisor = (aligned != call.ignore_index).sum().clamp(min=1)
    return total / (divisor.to(total.device) if torch.is_tensor(divisor) else divisor)
