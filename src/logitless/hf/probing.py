"""Running a layer's own code on made-up tensors, and comparing it with one of our formulas."""

import inspect
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Form = TypeVar("Form")


class Unrecognised(Exception):
    """The layer does something other than our op. The message says what."""


def attempt(probe: Callable[[], Form]) -> Form | str:
    """The probe's result, or why it has none."""
    try:
        return probe()
    except Unrecognised as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise  # One rank alone must not go another way than the rest.
    except Exception as error:
        return f"it cannot be probed ({type(error).__name__}: {error})"


def apart(probe: Callable[[], Form], device: torch.device | None = None, autocast: Any = None) -> Form:
    """Run under this autocast alone, and put back any random numbers that the layer's code draws."""

    def run() -> Form:
        kind = "cpu" if device is None or autocast is None else device.type
        with torch.random.fork_rng(devices=[]), torch.autocast(kind, autocast, enabled=autocast is not None):
            return probe()

    return in_new_thread(run)


def in_new_thread(work: Callable[[], Form]) -> Form:
    """A new thread has none of the caller's modes. Checkpointing above all must not see a probe's tensors."""
    outcome: Future[Form] = Future()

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


def made_up(shape: Sequence[int], seed: int, dtype: torch.dtype = torch.float32, spread: int = 0) -> Tensor:
    """Normal values. The rows' sizes range over `spread` powers of two each way, to bring out clamps and epsilons."""
    values = torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    sizes = torch.logspace(-spread, spread, values[..., 0].numel(), base=2, dtype=torch.float32)
    return (values * sizes.view(*shape[:-1], 1)).to(dtype).requires_grad_()


def is_close(got: Any, want: Tensor, tolerance: float = 2e-5) -> bool:
    """Each row is held to its own size."""
    if not torch.is_tensor(got) or got.shape != want.shape:
        return False
    got, want = got.detach().float(), want.detach().float()
    return bool(((got - want).abs() <= tolerance * want.abs().amax(-1, keepdim=True)).all())


def distance(got: Tensor, want: Tensor) -> int:
    """For choosing among forms that differ only in where they round."""
    return int((got != want).sum())


def is_same_function(got: Any, want: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Equal values do not rule out a detach or a scaled gradient."""
    if not is_close(got, want) or not got.requires_grad:
        return False
    upstream = made_up(want.shape, 99, want.dtype).detach()
    mine, theirs = (
        torch.autograd.grad(each, inputs, upstream, retain_graph=True, materialize_grads=True) for each in (got, want)
    )
    return all(is_close(*pair, 1e-3) for pair in zip(mine, theirs, strict=True))


def takes_one_input(module: nn.Module) -> bool:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return sum(each.default is each.empty for each in named) == 1
