"""The three ways to evaluate a tile of logits, and the one place that chooses among them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from logitless.compat.cuda import has_scaled_mm
from logitless.kernels import hardware
from logitless.ops.backend import forced_route, triton_unsupported_reason
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.routes import torch_rows
from logitless.ops.head.routes.route import Route, RowFunction
from logitless.ops.head.routes.rowwise import RowwiseRoute
from logitless.ops.head.types import Head
from logitless.ops.matmul import is_native

# The least positions, hidden size and multiply-adds per matmul at which FP8 was seen to gain.
FP8_LEAST = 2048, 896, 10**12


class Choice(NamedTuple):
    name: str  # "hopper", "general" or "torch"
    reason: str
    fp8: bool = False
    fp8_unsupported_reason: str = ""  # why it is not in FP8, if that was asked for


def choose_route(
    device: torch.device | str,
    dtype: torch.dtype,
    hidden_size: int | None,
    lora: bool = False,
    capped_smoothing: bool = False,
    divergence: bool = False,
) -> Choice:
    """Choose the fastest route for matmuls in `dtype`. `hidden_size` is None for logits that already exist."""
    device = torch.device(device)
    choice = _fastest(device, dtype, hidden_size, lora, capped_smoothing, divergence)
    if hidden_size is None or choice.name == "hopper" or is_native(device, dtype):
        return choice
    upcast = f"{dtype} is upcast in slabs, since this device has no such matmul with a float32 result"
    return Choice(choice.name, f"{choice.reason}; {upcast}")  # torch 2.8 cannot trace `_replace`.


def _fastest(
    device: torch.device, dtype: torch.dtype, hidden_size: int | None, lora: bool, capped: bool, divergence: bool
) -> Choice:
    if reason := triton_unsupported_reason(device, dtype):
        return Choice("torch", reason)
    forced = forced_route()
    if hidden_size is None:
        return Choice("general", "the logits already exist")
    if divergence:
        return Choice("general", "a divergence needs both heads' logits at once")
    if forced == "general" or (forced is None and not hardware.is_hopper(device)):
        return Choice("general", "it was forced" if forced else "the GPU is not a Hopper")
    if dtype != torch.bfloat16:
        return Choice("general", f"the matmuls are {dtype}, and the Hopper route needs bfloat16")
    if hidden_size % 8:
        return Choice("general", f"the hidden size {hidden_size} is not a multiple of 8")
    if lora:
        return Choice("general", "the head has LoRA")
    if capped:
        return Choice("general", "label smoothing is combined with a soft-cap")
    return Choice("hopper", "bfloat16 matmuls on a Hopper GPU")


def option_against_fp8(
    head: Head, options: LossOptions, scratch_bytes: int | None, uniform: bool = False
) -> str | None:
    """Name an option that rules FP8 out, if any. `uniform` says that all tokens will get the same upstream gradient."""
    reasons = {
        "the results are per token, as with reduction='none'": options.reduction == "none" and not uniform,
        "label smoothing would be rounded alike in every entry": options.label_smoothing > 0,
        "the bias is trained": head.bias is not None and head.bias.requires_grad,
        "scratch_bytes is set, and FP8 needs up to 2 GiB": scratch_bytes is not None,
    }
    return _first(reasons)


def choose_fp8(exact: Choice, head: Head, option: str | None) -> Choice:
    """Return the `exact` route with its backward matmuls in FP8, or else as it is, with the reason."""
    operands, hidden_size = [x for x in (head.hidden, head.weight) if x is not None], head.hidden.shape[-1]
    positions, work = head.hidden.numel() // hidden_size, head.hidden.numel() * head.vocab
    is_small = positions < FP8_LEAST[0] or hidden_size < FP8_LEAST[1] or work < FP8_LEAST[2]
    reasons = {
        f"the route is {exact.name} ({exact.reason})": exact.name != "hopper",
        "this torch has no FP8 matmul": not has_scaled_mm(),
        "the hidden size is not a multiple of 16": hidden_size % 16,
        "an operand is float16": any(x.dtype == torch.float16 for x in operands),
        "the head is too large for 2 GiB of scratch": head.vocab * hidden_size > 2**30 or hidden_size > 8192,
        "the head is split over ranks": head.shard is not None,
        "the head or the batch is too small to gain from it": is_small,
    }
    reason = option or _first(reasons)
    return Choice(exact.name, exact.reason, reason is None, reason or "")


def why_exact(choice: Choice) -> str:
    return f"precision='fp8' gives way to the exact route, as {choice.fp8_unsupported_reason}"


def _first(reasons: Mapping[str, object]) -> str | None:
    for reason, applies in reasons.items():
        if applies:
            return reason
    return None


def row_function(name: str) -> RowFunction:
    if name == "torch":
        return torch_rows.softmax_rows
    from logitless.kernels.head.softmax import softmax_rows

    return softmax_rows


def load_route(name: str, dtype: torch.dtype) -> Route:
    """Triton is imported only by a call that uses it."""
    if name != "hopper":
        return RowwiseRoute(row_function(name), dtype, in_torch=name == "torch")
    from logitless.ops.head.routes.hopper import HopperRoute

    return HopperRoute()
