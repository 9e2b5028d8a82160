"""The three ways to evaluate a tile of logits, and the one place that chooses among them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from logitless.kernels import hardware
from logitless.ops.head import Head
from logitless.ops.objective import LossOptions
from logitless.ops.routes import torch_rows
from logitless.ops.routes.route import Route, RowFunction
from logitless.ops.routes.rowwise import RowwiseRoute

_forced: list[str] = []


class Choice(NamedTuple):
    name: str  # "hopper", "general" or "torch"
    reason: str
    fp8: bool = False


def choose_route(
    device: torch.device | str,
    dtype: torch.dtype,
    hidden_size: int | None,
    low_rank: bool = False,
    capped_smoothing: bool = False,
    divergence: bool = False,
) -> Choice:
    """The fastest route for products in `dtype`. `hidden_size` is None for logits that already exist."""
    device = torch.device(device)
    forced = _forced[-1] if _forced else None
    if forced == "torch":
        return Choice("torch", "it was forced")
    if forced is None and (obstacle := hardware.triton_obstacle(device, dtype)):
        return Choice("torch", obstacle)
    if hidden_size is None:
        return Choice("general", "the logits already exist")
    if divergence:
        return Choice("general", "a divergence needs both heads' logits at once")
    if forced == "general" or (forced is None and not hardware.is_hopper(device)):
        return Choice("general", "it was forced" if forced else "the GPU is not a Hopper")
    if dtype != torch.bfloat16:
        return Choice("general", f"the products are {dtype}, and the Hopper route needs bfloat16")
    if hidden_size % 8:
        return Choice("general", f"the hidden size {hidden_size} is not a multiple of 8")
    if low_rank:
        return Choice("general", "the head has a low-rank term")
    if capped_smoothing:
        return Choice("general", "label smoothing is combined with a soft-cap")
    return Choice("hopper", "bfloat16 products on a Hopper GPU")


def choose_fp8(exact: Choice, head: Head, options: LossOptions, scratch_bytes: int | None) -> Choice:
    """The `exact` route with its backward products in FP8, or else as it is, with the reason."""
    operands = [x for x in (head.hidden, head.weight) if x is not None]
    obstacles = {
        "it needs the Hopper route": exact.name != "hopper",
        "the hidden size is not a multiple of 16": head.hidden.shape[-1] % 16,
        "an operand is float16": any(x.dtype == torch.float16 for x in operands),
        "the weight's FP8 copy would take over half the scratch": head.vocab * head.hidden.shape[-1] > 2**30,
        "the results are per token": options.reduction == "none",
        "label smoothing would be rounded alike in every entry": options.label_smoothing,
        "the bias is trained": head.bias is not None and head.bias.requires_grad,
        "the head is split over ranks": head.shard is not None,
        "scratch_bytes is set": scratch_bytes is not None,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            return Choice(exact.name, f"{exact.reason}; not in FP8, as {obstacle}")
    return Choice(exact.name, f"{exact.reason}, with the softmax's light tail in FP8", fp8=True)


@contextmanager
def force_route(name: str) -> Iterator[None]:
    """For tests: choose as a machine whose best route is `name` would, in every thread."""
    if name not in ("hopper", "general", "torch"):
        raise ValueError(f"unknown route {name!r}")
    _forced.append(name)
    try:
        yield
    finally:
        _forced.pop()


def row_function(name: str) -> RowFunction:
    if name == "torch":
        return torch_rows.softmax_rows
    from logitless.kernels.softmax_rows import softmax_rows

    return softmax_rows


def load_route(name: str, dtype: torch.dtype) -> Route:
    """Triton is imported only by a call that uses it."""
    if name != "hopper":
        return RowwiseRoute(row_function(name), dtype, in_torch=name == "torch")
    from logitless.ops.routes.hopper import HopperRoute

    return HopperRoute()
