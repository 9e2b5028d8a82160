"""A patched model's `loss_function`. It hands over the loss that the head has computed.

The head ran on what the probe had foreseen, so this is also where the forward is held to that. Only the check of the
placeholder's values involves the device.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss import loss_utils

from logitless.compat.autograd import made_after
from logitless.compat.modules import LOSS_FUNCTION
from logitless.hf import probing
from logitless.hf.context import local
from logitless.hf.errors import Unsupported
from logitless.hf.head import sharding
from logitless.hf.head.call import Call, next_tokens, version
from logitless.hf.head.outputs import as_plain
from logitless.hf.head.transform import WAY_OUT, depend_and_check, has_other_inputs, same_values
from logitless.hf.hooks import origin
from logitless.hf.snapshot import Memo, Snapshot
from logitless.losses import dft
from logitless.ops.checks import IGNORE_INDEX
from logitless.ops.head.cross_entropy import cross_entropy

_CAUSAL = "ForCausalLM"
_OTHER_LABELS = f"logitless: the forward gave its loss other labels than it was given. {WAY_OUT}"


class LossFunction:
    """Outside a fused call it runs whichever loss the stock model would have now."""

    __name__ = "loss_function"

    def __init__(self, model: Any) -> None:
        self.model, self.memo = model, Memo()
        self.own = vars(model).get(LOSS_FUNCTION)
        """The loss that was set on the model before, if any."""
        self.uses_cross_entropy = False
        """Whether `logitless.cross_entropy` stands in for transformers' causal loss on real logits."""

    def stock(self) -> Callable[..., Tensor]:
        chosen = loss_utils.LOSS_MAPPING.get(getattr(self.model, "loss_type", None))
        return self.own or chosen or loss_utils.LOSS_MAPPING[_CAUSAL]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if local.call is not None:
            return _loss_of_call(local.call, self.stock(), *args, **kwargs)
        return (loss_from_logits if self.uses_cross_entropy and self.is_causal() else self.stock())(*args, **kwargs)

    @torch.compiler.disable
    def is_causal(self) -> bool:
        try:
            self.memo.get((), lambda snapshot: probe_loss(self.model, snapshot))
        except Unsupported:
            return False
        return True


def install_loss(model: Any) -> LossFunction:
    if not isinstance(vars(model).get(LOSS_FUNCTION), LossFunction):
        vars(model)[LOSS_FUNCTION] = LossFunction(model)
    return vars(model)[LOSS_FUNCTION]


def probe_loss(model: Any, snapshot: Snapshot) -> None:
    """Refuse unless the loss that the stock model would call is transformers' causal one, all the way down."""
    snapshot.attributes(model, ("loss_function", LOSS_FUNCTION, "loss_type"))
    for key in (getattr(model, "loss_type", None), _CAUSAL):
        snapshot.item(snapshot.item(vars(loss_utils), "LOSS_MAPPING"), key)
    loss = model.loss_function.stock() if isinstance(model.loss_function, LossFunction) else model.loss_function
    name = getattr(loss, "__name__", type(loss).__name__)
    if (origin(loss), name) != (loss_utils.__name__, "ForCausalLMLoss"):
        raise Unsupported(f"its loss function is {name}, not ForCausalLMLoss", "logitless.token_scores serves others")

    def probe() -> bool:
        logits, labels = probing.synthetic((2, 3, 7), 0), torch.tensor([[0, 1, IGNORE_INDEX], [4, 5, 6]])
        total = -logits.log_softmax(-1)[[0, 1, 1], [0, 0, 1], [1, 5, 6]].sum()
        pairs = (loss(logits, labels, 7), total / 3), (loss(logits, labels, 7, num_items_in_batch=5), total / 5)
        return all(probing.is_same_function(got[None], want[None], [logits]) for got, want in pairs)

    is_same, trace = probing.traced(probe, snapshot, [loss])
    if source := trace.foreign_source():
        raise Unsupported(f"its loss function runs code from {source}", "undo that")
    if trace.replaced or not is_same:
        raise Unsupported("its loss function is not the plain cross-entropy, as a function under it was replaced")


def loss_from_logits(
    logits: Tensor,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = IGNORE_INDEX,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Tensor:
    """Compute ForCausalLMLoss without its fp32 copy of the logits."""
    aligned = next_tokens(labels, ignore_index) if shift_labels is None else shift_labels
    count = num_items_in_batch
    loss = cross_entropy(
        logits.reshape(-1, vocab_size),
        aligned.flatten().to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if count is None else "sum",
    )
    return loss if count is None else loss / (count.to(loss.device) if torch.is_tensor(count) else count)


def _loss_of_call(
    call: Call,
    stock: Callable[..., Tensor],
    /,
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = IGNORE_INDEX,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Tensor:
    foreseen = _same_labels(call, labels if shift_labels is None else shift_labels)
    smoothed = call.request.options.label_smoothing > 0
    if call.result is not None:
        if call.loss is not None or not foreseen:
            raise RuntimeError(_OTHER_LABELS)
        if ignore_index != call.ignore_index or not _same_count(num_items_in_batch, call.count):
            raise RuntimeError(f"logitless: the forward gave its loss other keywords than it was given. {WAY_OUT}")
        call.loss = _with_labels_compared(call, _fused_loss(call, logits), labels, shift_labels)
    elif smoothed:
        call.loss = _smoothed_loss(call, logits)
    elif call.request.token_scaling:
        aligned = call.aligned.flatten().to(logits.device)
        losses = F.cross_entropy(logits.float().flatten(0, -2), aligned, ignore_index=ignore_index, reduction="none")
        call.loss = _scaled_mean(call, losses)
    else:
        is_ours = (foreseen or call.preshifted) and not (call.gives_shift_labels and shift_labels is not None)
        aligned = call.aligned.contiguous() if is_ours else shift_labels
        call.loss = stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, aligned, **kwargs)
    if not torch.compiler.is_compiling():
        call.loss_node = call.loss.grad_fn
    # Models add their auxiliary terms in place, and Trainer's smoothed loss must be left without them.
    return call.loss.clone() if smoothed else call.loss


def _same_labels(call: Call, labels: Tensor) -> bool:
    """Tell whether these are the labels that the forward was given. Where only their values could tell, say yes."""
    if torch.compiler.is_compiling() or labels.device != call.labels.device:
        return labels.numel() == call.labels.numel()
    is_given = same_values(labels, call.labels) or (call.gives_shift_labels and same_values(labels, call.aligned))
    return is_given and (version(call.labels), version(call.aligned)) == call.versions


def _with_labels_compared(call: Call, loss: Tensor, labels: Tensor, shift_labels: Tensor | None) -> Tensor:
    """Compare the values that `_same_labels` took on trust, if the forward is the user's. That waits for the GPU."""
    given = labels if shift_labels is None else shift_labels
    if call.watched_head is None or not (torch.compiler.is_compiling() or given.device != call.labels.device):
        return loss
    if shift_labels is None and call.preshifted:
        return loss + _require_equal(given, call.labels)
    aligned = next_tokens(given.view_as(call.labels), call.ignore_index) if shift_labels is None else given
    return loss + _require_equal(aligned, call.aligned)


@torch.library.custom_op("logitless::require_equal", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _require_equal(labels: Tensor, expected: Tensor) -> Tensor:
    """Return a zero, which keeps this op in a compiled graph."""
    if not torch.equal(labels.flatten().to(expected), expected.flatten()):
        raise RuntimeError(_OTHER_LABELS)
    return torch.zeros((), device="cpu")


@_require_equal.register_fake
def _(labels: Tensor, expected: Tensor) -> Tensor:
    return torch.empty((), device="cpu")


def _same_count(count: Any, expected: Any) -> bool:
    if torch.is_tensor(count) and torch.is_tensor(expected):
        return count is expected or count.device != expected.device
    return not torch.is_tensor(count) and not torch.is_tensor(expected) and count == expected


def _fused_loss(call: Call, seen: Tensor) -> Tensor:
    assert call.result is not None
    value = call.result.value
    loss = depend_on_placeholder(call, _scaled_mean(call, value) if call.request.token_scaling else value, seen)
    divisor = call.request.divisor
    return (loss.reshape(divisor.shape) if torch.is_tensor(divisor) and divisor.ndim else loss).to(seen.device)


def _scaled_mean(call: Call, losses: Tensor) -> Tensor:
    """Take the mean of the tokens' cross-entropies, each times its target's probability."""
    counted = (call.aligned != call.ignore_index).to(losses.device)
    divisor = call.request.divisor
    return dft(
        -losses.view(1, -1), counted.reshape(1, -1), divisor=None if divisor is None else torch.as_tensor(divisor)
    )


def depend_on_placeholder(call: Call, value: Tensor, seen: Tensor) -> Tensor:
    """Make `value` depend on `seen`, which is what the model made of the placeholder logits, and check `seen`."""
    assert call.sent is not None
    seen = sharding.whole(as_plain(seen))
    if seen.numel() != call.sent.numel():
        raise RuntimeError(f"logitless: the loss got {tuple(seen.shape)}, which is not the head's output. {WAY_OUT}")
    if not torch.compiler.is_compiling() and has_other_inputs(seen, call.sent_node):
        raise RuntimeError(f"logitless: trainable weights act on the logits after the head. {WAY_OUT}")
    # The first call waits for its check, since an optimiser that steps during the backward pass would not.
    wait = not seen.requires_grad or (not torch.compiler.is_compiling() and call.report.fused_calls == 1)
    return depend_and_check(value, call.sent, seen, None if _untouched(call, seen) else call.transform, wait=wait)


def _untouched(call: Call, seen: Tensor) -> bool:
    """Most models hand the head's output straight to the loss, and that shows without reading the device."""
    if call.sent_version is None or call.transform.scale != 1 or call.transform.softcap is not None:
        return False
    assert call.result is not None and call.result.placeholder is not None
    return same_values(seen, call.result.placeholder) and version(call.result.placeholder) == call.sent_version


def _smoothed_loss(call: Call, logits: Tensor) -> Tensor:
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


def require_one_reader(call: Call, total: Tensor) -> None:
    """Raise if the model's `total` loss reaches the head other than through our loss, and so read the placeholder."""
    assert call.result is not None
    if torch.compiler.is_compiling() or (head := call.result.value.grad_fn) is None:
        return
    ahead, visited = [total.grad_fn], {None, call.loss_node}
    while ahead:
        node = ahead.pop()
        if node is head and node not in visited:
            raise RuntimeError(f"logitless: another term of the model's loss read the skipped logits. {WAY_OUT}")
        # Only what was computed after the head can have read its output, which keeps this walk to a few nodes.
        if node not in visited and node is not None and made_after(node, head):
            visited.add(node)
            ahead += [earlier for earlier, _ in node.next_functions]
