"""Running a module's own code on synthetic tensors, and comparing it with one of our formulas.

Every probe runs through `traced`, which notes what the code could read (`trace.py`) and undoes what it stored
(`rollback.py`). Probes differ in the copy that they run it on, since no real weight may be read:

    stubs.py               one layer, with the tensors or children that its probe hands it
    head/stub_model.py     a model without its backbone, to see what its forward does to the logits
    backbone/synthetic.py  a whole model on synthetic weights, to see whether it may be unpadded
"""

import contextlib
import gc
import random
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from logitless.compat.deepspeed import outside_zero_init
from logitless.hf.context import local
from logitless.hf.errors import Hooked, Unsupported
from logitless.hf.snapshot import Snapshot
from logitless.hf.trace import Trace
from logitless.ops.backend import in_new_thread

Result = TypeVar("Result")
_ONE_AT_A_TIME = threading.Lock()


def traced(
    probe: Callable[[], Result],
    snapshot: Snapshot,
    roots: Iterable[Any],
    *,
    ignored: Collection[str] = (),
    autocast: tuple[str, torch.dtype | None] = ("cpu", None),
) -> tuple[Result, Trace]:
    """Run `probe` under that device type's autocast alone, and note in `snapshot` all that it could have read.

    `roots` are the real modules or functions whose code it runs, and `ignored` the attributes that it sets itself.
    Any error becomes `Unsupported`. Random numbers that the code draws are put back, and what it stores is undone.
    """
    trace, (device, dtype) = Trace(), autocast

    def run() -> Result:
        local.is_probing = True
        with torch.autocast(device if dtype else "cpu", dtype, dtype is not None):
            sys.settrace(trace)
            try:
                return probe()
            except (Unsupported, torch.OutOfMemoryError):  # One rank alone must not go another way than the rest.
                raise
            except Exception as error:
                raise Unsupported(f"its code cannot be probed: {type(error).__name__}: {error}") from error
            finally:
                sys.settrace(None)

    try:
        with _without_lasting_effects(trace):
            return in_new_thread(run), trace
    finally:
        # What the code writes is no setting, or each call would have it probed again.
        trace.note(snapshot, roots, {*ignored, *trace.written})


@contextlib.contextmanager
def _without_lasting_effects(trace: Trace) -> Iterator[None]:
    # The probed code may call a patched model, whose own probes cannot wait for this one.
    with contextlib.nullcontext() if local.is_probing else _ONE_AT_A_TIME, outside_zero_init():
        collects, torch_state, python_state = gc.isenabled(), torch.get_rng_state(), random.getstate()
        gc.disable()  # Or a stranger's finalizer could be traced, on one rank and not on another.
        try:
            yield
        finally:
            if collects:
                gc.enable()
            trace.written = trace.rollback.restore()
            trace.draws = random.getstate() != python_state or not torch.equal(torch.get_rng_state(), torch_state)
            torch.set_rng_state(torch_state)
            if trace.foreign_source():
                random.setstate(python_state)


def probed(probe: Callable[[], Result], snapshot: Snapshot, roots: Sequence[Any], **options: Any) -> Result:
    """Run `traced` on code that a kernel is to replace, and refuse it if it does what a kernel would not."""
    result, trace = traced(probe, snapshot, roots, **options)
    if trace.replaced:
        raise Hooked(trace.replaced[0], "undo that for the fast path")
    if trace.written:
        raise Unsupported(f"its forward stores `{trace.written[0]}`")
    if trace.foreign_source() and (trace.draws or trace.tensors):
        raise Unsupported(f"its forward {'draws random numbers' if trace.draws else 'reads a tensor of its own'}")
    return result


def kernel_failure(name: str, is_right: Callable[[], bool]) -> str | None:
    """Run a check of one of our kernels on the real device, without gradients, and say how it failed if it did."""
    try:
        return None if in_new_thread(torch.no_grad()(is_right)) else f"the {name} kernel gives another result here"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"the {name} kernel fails here: {type(error).__name__}: {str(error).strip()[-200:]}"


def synthetic(shape: Sequence[int], seed: int, dtype: torch.dtype = torch.float32, spread: int = 0) -> Tensor:
    """Draw normal values. The rows' sizes range over `spread` powers of two each way, to show clamps and epsilons."""
    values = torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    sizes = torch.logspace(-spread, spread, values[..., 0].numel(), base=2, dtype=torch.float32)
    return (values * sizes.view(*shape[:-1], 1)).to(dtype).requires_grad_()


def is_close(got: Any, want: Tensor, tolerance: float = 2e-5) -> bool:
    """Compare each row relative to its own largest entry."""
    if not torch.is_tensor(got) or got.shape != want.shape:
        return False
    got, want = got.detach().float(), want.detach().float()
    return bool(((got - want).abs() <= tolerance * want.abs().amax(-1, keepdim=True)).all())


def count_differences(got: Tensor, want: Tensor) -> int:
    """Tell apart formulas that differ only in where they round."""
    return int((got != want).sum())


def is_same_function(got: Any, want: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Compare values and gradients, since equal values do not rule out a detach or a scaled gradient."""
    if not is_close(got, want) or not got.requires_grad:
        return False
    upstream = synthetic(want.shape, 99, want.dtype).detach()
    mine, theirs = (
        torch.autograd.grad(each, inputs, upstream, retain_graph=True, materialize_grads=True) for each in (got, want)
    )
    return all(is_close(*pair, 1e-3) for pair in zip(mine, theirs, strict=True))
