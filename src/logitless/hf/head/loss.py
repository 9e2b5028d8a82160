"""A patched model's `loss_function`. It hands over the loss that the head has computed.

The head ran on what the probe had foreseen, so this is also where the forward is held to that. Only the check of the
link's values involves the device.
"""

from typing import Any

import torch
import torch.nn.functional as F
from transformers.loss.loss_utils import ForCausalLMLoss

from logitless.hf.head import sharding
from logitless.hf.head.call import Call, local, version
from logitless.hf.head.probe import same_values
from logitless.hf.head.transform import WAY_OUT, has_other_inputs, tie
from logitless.losses import dft


def loss_function(
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> torch.Tensor:
    call = local.call
    if call is None:
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    foreseen = _same_labels(call, labels if shift_labels is None else shift_labels)
    smoothed = call.request.options.label_smoothing > 0
    if call.result is not None:
        if call.loss is not None or not foreseen:
            raise RuntimeError(f"logitless: the forward gave its loss other labels than it was given. {WAY_OUT}")
        if ignore_index != call.ignore_index or not _same_count(num_items_in_batch, call.count):
            raise RuntimeError(f"logitless: the forward gave its loss other keywords than it was given. {WAY_OUT}")
        call.loss = _fused_loss(call, sharding.whole(logits))
    elif smoothed:
        call.loss = _smoothed_loss(call, logits)
    elif call.request.token_scaling:
        aligned = call.aligned.flatten().to(logits.device)
        losses = F.cross_entropy(logits.float().flatten(0, -2), aligned, ignore_index=ignore_index, reduction="none")
        call.loss = _scaled_mean(call, losses)
    else:
        aligned = call.aligned.contiguous() if foreseen or call.preshifted else shift_labels
        call.loss = ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, aligned, **kwargs)
    if not torch.compiler.is_compiling():
        call.loss_node = call.loss.grad_fn
    # Models add their auxiliary terms in place, and Trainer's smoothed loss must be left without them.
    return call.loss.clone() if smoothed else call.loss


def _same_labels(call: Call, labels: torch.Tensor) -> bool:
    """Whether these are the labels that the forward was given. A copy on another device has to be trusted."""
    if torch.compiler.is_compiling() or labels.device != call.labels.device:
        return labels.numel() == call.labels.numel()
    return same_values(labels, call.labels) and version(call.labels) == call.labels_version


def _same_count(count: Any, expected: Any) -> bool:
    if torch.is_tensor(count) and torch.is_tensor(expected):
        return count is expected or count.device != expected.device
    return not torch.is_tensor(count) and not torch.is_tensor(expected) and count == expected


def _fused_loss(call: Call, seen: torch.Tensor) -> torch.Tensor:
    assert call.result is not None
    value = call.result.value
    loss = tied(call, _scaled_mean(call, value) if call.request.token_scaling else value, seen)
    divisor = call.request.divisor
    return (loss.reshape(divisor.shape) if torch.is_tensor(divisor) and divisor.ndim else loss).to(seen.device)


def _scaled_mean(call: Call, losses: torch.Tensor) -> torch.Tensor:
    """The mean of the tokens' cross-entropies, each times its target's probability."""
    counted = (call.aligned != call.ignore_index).to(losses.device)
    divisor = call.request.divisor
    return dft(
        -losses.view(1, -1), counted.reshape(1, -1), divisor=None if divisor is None else torch.as_tensor(divisor)
    )


def tied(call: Call, value: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    """`value`, made to depend on `seen`, which is what became of the call's link."""
    assert call.sent is not None
    if seen.numel() != call.sent.numel():
        raise RuntimeError(f"logitless: the loss got {tuple(seen.shape)}, which is not the head's output. {WAY_OUT}")
    if not torch.compiler.is_compiling() and has_other_inputs(seen, call.link_node):
        raise RuntimeError(f"logitless: trainable weights act on the logits after the head. {WAY_OUT}")
    # The first call waits for its check, since an optimiser that steps during the backward pass would not.
    wait = not seen.requires_grad or (not torch.compiler.is_compiling() and call.report.fused_calls == 1)
    return tie(value, call.sent, seen, call.tail, untouched=_untouched(call, seen), wait=wait)


def _untouched(call: Call, seen: torch.Tensor) -> bool:
    """Most models hand the head's output straight to the loss, and that shows without reading the device."""
    if call.link_version is None or call.tail.scale != 1 or call.tail.softcap is not None:
        return False
    assert call.result is not None and call.result.placeholder is not None
    return same_values(seen, call.result.placeholder) and version(call.result.placeholder) == call.link_version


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


def require_one_reader(call: Call, total: torch.Tensor) -> None:
    """The model's `total` loss must reach the head only through our loss: another term would have read the link."""
    assert call.result is not None
    if torch.compiler.is_compiling() or (head := call.result.value.grad_fn) is None:
        return
    ahead, visited = [total.grad_fn], {None, call.loss_node}
    while ahead:
        node = ahead.pop()
        if node is head and node not in visited:
            raise RuntimeError(f"logitless: another term of the model's loss read the skipped logits. {WAY_OUT}")
        # Only what was computed after the head can have read its output, which keeps this walk to a few nodes.
        if node not in visited and node is not None and node._sequence_nr() > head._sequence_nr():
            visited.add(node)
            ahead += [earlier for earlier, _ in node.next_functions]
