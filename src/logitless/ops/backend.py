"""Whether an op launches Triton kernels or runs in plain torch, and in which dtype."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from logitless.compat.autograd import functorch_is_active, has_storage
from logitless.kernels import hardware

Result = TypeVar("Result")
_PLAIN = Tensor, torch.nn.Parameter
_forced: list[str] = []
_uses_triton: dict[tuple[object, ...], bool] = {}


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


def forced_route() -> str | None:
    return _forced[-1] if _forced else None


def triton_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Say why ops on such tensors run in plain torch, or return None if they launch Triton kernels."""
    if _forced:
        return "it was forced" if _forced[-1] == "torch" else None
    return hardware.triton_unsupported_reason(device, dtype)


def uses_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Cache `triton_unsupported_reason` for the layer ops, which ask at every launch."""
    key = device, dtype, *_forced
    if key not in _uses_triton:
        _uses_triton[key] = triton_unsupported_reason(device, dtype) is None
    return _uses_triton[key]


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype that autocast gives matmuls on `device`, or None where it is off."""
    kind = device.type  # Each read builds the string.
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def is_traced() -> bool:
    """Say whether to use plain formulas: torch.compile fuses them, and torch.func can transform nothing else."""
    return torch.compiler.is_compiling() or functorch_is_active()


def has_kernels(x: Tensor, *others: Tensor | None) -> bool:
    """Say whether a Function may launch Triton on these tensors. Grad mode is on there only for a second derivative."""
    if torch.is_grad_enabled() or not uses_triton(x.device, x.dtype) or not x.numel():
        return False
    for each in (x, *others):
        if each is not None and (type(each) not in _PLAIN or each.dtype is torch.float64 or not has_storage(each)):
            return False
    return True


def is_readable(tensor: Tensor) -> bool:
    """Say whether a kernel can read `tensor`. A gradient may lack storage, as a pending collective's result does."""
    return type(tensor) in _PLAIN and has_storage(tensor)


def in_new_thread(work: Callable[[], Result]) -> Result:
    """Run a check without any of the caller's modes. Checkpointing above all must not see its tensors."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # Not an executor, which refuses work once the main thread has ended.
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return outcome.result()


def upcast(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
