"""Argument checks of the head's functions. Each error names the value, and comes before anything is launched."""

from collections.abc import Sequence

import torch
from torch import Tensor

from logitless.ops.checks import check_channels, check_companion, check_device, check_floats, check_number, check_tensor
from logitless.ops.head.objective import OUTPUTS, LossOptions
from logitless.ops.head.types import Head, Teacher

NAMED_OUTPUTS = tuple(name for name in OUTPUTS if name != "selected")


def check_head(head: Head, labels: Tensor) -> None:
    hidden, name = head.hidden, "logits" if head.weight is None else "hidden"
    check_channels(name, hidden)
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"target has shape {list(labels.shape)}, but {name} of shape {list(hidden.shape)} "
            f"needs {list(hidden.shape[:-1])}"
        )
    if head.weight is not None:
        _check_projection(head, head.weight)
    check_number("logit_scale", head.scale)
    check_number("temperature", head.temperature, positive=True)
    if head.softcap is not None:
        check_number("softcap", head.softcap, positive=True)


def _check_projection(head: Head, weight: Tensor) -> None:
    hidden = head.hidden
    check_floats("weight", weight)
    if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1] or (len(weight) == 0 and head.shard is None):
        hint = "; ZeRO-3 and FSDP show a weight like this outside its module's call, so use logitless.patch"
        raise ValueError(
            f"weight has shape {list(weight.shape)}, but hidden of shape {list(hidden.shape)} "
            f"needs [vocabulary, {hidden.shape[-1]}]{hint if weight.dim() == 1 else ''}"
        )
    check_device("weight", weight, hidden)
    if head.bias is not None:
        check_companion("bias", head.bias, (len(weight),), hidden)
    if head.lora is not None:
        xa, lora_b = head.lora
        check_companion("LoRA's xa", xa, (*hidden.shape[:-1], xa.shape[-1]), hidden)
        check_companion("lora_b", lora_b, (len(weight), xa.shape[-1]), hidden)
    rows = len(weight) if head.shard is None else head.shard.vocab
    if head.width is not None and not 0 < head.width <= rows:
        raise ValueError(f"width must be in [1, {rows}], got {head.width}")


def check_options(head: Head, options: LossOptions, outputs: Sequence[str], scratch_bytes: int | None) -> None:
    if options.reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {options.reduction!r}")
    check_number("label_smoothing", options.label_smoothing)
    if not 0 <= options.label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1], got {options.label_smoothing}")
    check_number("z_loss", options.z_loss)
    if options.z_loss < 0:
        raise ValueError(f"z_loss must not be negative, got {options.z_loss}")
    _check_weights("class_weight", options.class_weight, (head.vocab,), head.hidden)
    _check_weights("token_weight", options.token_weight, head.hidden.shape[:-1], head.hidden)
    check_outputs(outputs, NAMED_OUTPUTS)
    if scratch_bytes is not None:
        if not isinstance(scratch_bytes, int) or isinstance(scratch_bytes, bool):
            raise TypeError(f"scratch_bytes must be an int, got {scratch_bytes!r}")
        check_number("scratch_bytes", scratch_bytes, positive=True)


def check_outputs(outputs: Sequence[str], known: Sequence[str]) -> None:
    if not isinstance(outputs, (tuple, list, set)):
        raise TypeError(f"outputs must be a tuple of names, such as ('entropy',), got {outputs!r}")
    for name in outputs:
        if name not in known:
            raise ValueError(f"unknown output {name!r}; choose from {', '.join(known)}")


def check_direct_call(hidden: Tensor, weight: Tensor, per_token: Tensor | None) -> None:
    """Refuse a missing weight, and labels on another device. `project` takes both; from a user they are mistakes."""
    if weight is None:
        raise TypeError("weight must be a tensor, got None; for existing logits use logitless.cross_entropy")
    check_beside(hidden, per_token)


def check_beside(hidden: Tensor, target: Tensor | None) -> None:
    if isinstance(target, Tensor) and isinstance(hidden, Tensor):
        check_device("the mask" if target.dtype == torch.bool else "target", target, hidden)


def check_mask(mask: Tensor | None, hidden: Tensor) -> None:
    check_floats("hidden", hidden)
    if mask is not None:
        check_companion("mask", mask, hidden.shape[:-1], hidden, floats=False)
        if mask.is_floating_point():
            raise TypeError(f"mask must hold booleans or integers, got {mask.dtype}; weights go in token_weight")


def check_teacher(
    teacher: Teacher, student: Head, labels: Tensor, options: LossOptions, outputs: Sequence[str]
) -> None:
    try:
        check_floats("weight", teacher.head.weight)
        check_floats("hidden", teacher.head.hidden)
        if teacher.head.hidden.shape[:-1] != labels.shape:
            raise ValueError(
                f"hidden has shape {list(teacher.head.hidden.shape)}, but the tokens are {list(labels.shape)}"
            )
        check_head(teacher.head, labels)
        check_device("hidden", teacher.head.hidden, student.hidden)
    except (TypeError, ValueError) as error:
        raise type(error)(f"for the teacher, {error}") from None
    if teacher.head.vocab != student.vocab:
        raise ValueError(f"the teacher has a vocabulary of {teacher.head.vocab} and the student one of {student.vocab}")
    if (teacher.head.hidden.dtype == torch.float64) != (student.hidden.dtype == torch.float64):
        raise TypeError(f"the teacher is {teacher.head.hidden.dtype} and the student {student.hidden.dtype}")
    if not 0 <= teacher.beta <= 1:
        raise ValueError(f"beta must be in [0, 1], got {teacher.beta}")
    if student.shard or teacher.head.shard or teacher.head.lora:
        raise ValueError("a divergence supports neither a head split by vocabulary nor LoRA on the teacher")
    if options.label_smoothing or options.z_loss or options.class_weight is not None:
        raise ValueError("a divergence takes no label_smoothing, z_loss or class_weight")
    check_outputs(outputs, ("entropy",))


def checked_ids(name: str, ids: Tensor, head: Head) -> Tensor:
    """Check `ids` [..., K], and return them as int64 on the head's device."""
    check_tensor(name, ids)
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"{name} must hold integer token ids, got {ids.dtype}")
    if ids.dim() == 0 or ids.shape[:-1] != head.hidden.shape[:-1] or ids.shape[-1] == 0:
        raise ValueError(f"{name} must have shape {[*head.hidden.shape[:-1], 'K']}, got {list(ids.shape)}")
    ids = ids.to(head.hidden.device, torch.int64)
    return (_ids_in_range_op if torch.compiler.is_compiling() else _ids_in_range)(ids, head.vocab, name)


def _ids_in_range(ids: Tensor, vocab: int, name: str) -> Tensor:
    bad = (ids < -1) | (ids >= vocab)
    if bad.any():
        position = bad.nonzero()[0].tolist()
        raise ValueError(
            f"{name} has {ids[tuple(position)].item()} at position {position}: ids must be in [0, {vocab - 1}], or -1"
        )
    return ids.clone()


# Opaque to torch.compile, which cannot trace a branch on a tensor's values.
_ids_in_range_op = torch.library.custom_op(
    "logitless::ids_in_range", _ids_in_range, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_ids_in_range_op.register_fake(lambda ids, vocab, name: torch.empty_like(ids))


def _check_weights(name: str, weights: Tensor | None, shape: Sequence[int], hidden: Tensor) -> None:
    if weights is None:
        return
    check_companion(name, weights, shape, hidden, floats=False)
    if weights.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which it would not get: detach it, or use reduction='none' and multiply"
        )
