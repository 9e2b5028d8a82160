"""One contender's training steps on one job: their time, their memory and what they computed."""

import gc
import inspect
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

import logitless
from logitless.bench.failures import Unavailable, failure_noted
from logitless.bench.memory import MIB, with_peak_bytes
from logitless.bench.results import NOT_REPLAYED, OURS, Row
from logitless.bench.step.batches import Batch, make_batches
from logitless.bench.step.busy import busy_time_noted
from logitless.bench.step.contenders import Contender
from logitless.bench.step.jobs import Job
from logitless.bench.step.models import build_model, import_libraries
from logitless.bench.timing import time_each

# The first step compiles, the second is the first to hold the optimiser's state throughout, and the clock settles.
WARM_UP_STEPS = 3


class Trainee:
    """A job's model as one contender prepares it, with its optimiser."""

    def __init__(self, job: Job, contender: Contender, device: torch.device) -> None:
        is_ours = contender.library == OURS
        if is_ours and (unknown := contender.options.keys() - inspect.signature(logitless.patch).parameters.keys()):
            raise TypeError(f"this logitless's patch has no option {min(unknown)!r}")
        self.job, self.contender, self.device = job, contender, device
        _limit_memory(None, device)
        self.model = build_model(job, contender, device)
        free_memory()
        _limit_memory(contender.cap, device)  # Only now, since a 4-bit model starts out in 16 bits.
        options: dict[str, Any] = {"strict": True, **contender.options}
        self.report = logitless.patch(self.model, **options) if is_ours else None
        self.keywords = {} if is_ours else contender.options
        self.trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimiser = torch.optim.AdamW(self.trained, lr=1e-5, fused=True)
        self.first: tuple[float, float] | None = None
        """The first step's loss and gradient norm."""
        self.last_loss = torch.zeros(())

    def batches(self, job: Job) -> list[Batch]:
        return make_batches(job, self.device, self.contender.flatten and job.padded)

    def step(self, batch: Batch) -> None:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.job.lora):
            loss = self.model(**batch, **self.keywords).loss
        loss.backward()
        if self.first is None:
            self.first = loss.item(), _norm([each.grad for each in self.trained if each.grad is not None])
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.last_loss = loss.detach()

    def run_pass(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self.step(batch)

    def peak_bytes(self, step: Callable[[], None]) -> int:
        """A CPU's figure leaves out the weights and the optimiser's state."""
        held = torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else 0
        return held + with_peak_bytes(step, self.device)[1]

    def token_counts(self) -> dict[str, int]:
        """Read the report's totals so far, if this logitless has them."""
        counts = {name: getattr(self.report, name, None) for name in ("tokens_given", "tokens_computed")}
        return {name: count for name, count in counts.items() if count is not None}

    def proven_route(self) -> str:
        if (report := self.report) is None:
            return "flattened" if self.contender.flatten and self.job.padded else ""
        head_ran = report.fused_calls or self.contender.options.get("head") is False
        if not head_ran or set(report.layer_calls) != set(report.fused_layers) or report.layer_fallbacks:
            raise RuntimeError(f"the step was not fused throughout: {report}")
        is_eager = self.contender.options.get("graphs") and not report.replayed_calls
        if is_eager and not report.recording_seconds:  # Graphs that were tried and did not pay are a result.
            raise Unavailable(f"nothing was replayed: {'; '.join(report.eager_calls)}")
        in_fp8 = "fp8" in report.layer_precisions if report.precision == "fp8-all" else report.ran_in_fp8
        if report.precision != "exact" and not in_fp8:
            raise Unavailable("; ".join(report.notes))
        return NOT_REPLAYED if is_eager else f"{report.route} route" if report.route else ""


def prepare(jobs: Sequence[Job], contender: Contender, device: torch.device, busy: bool) -> None:
    """Do what takes time and needs no turn on the device, so that all contenders can do it at once."""
    for job in jobs:
        with suppress(Exception):  # The job meets the same error, and puts it in its row.
            import_libraries(job, contender)
    if contender.library == OURS:
        logitless.patch  # noqa: B018
    if device.type == "cuda":
        # The profiler leaves launches a little slower for good. Started here, it does that to every job alike.
        with busy_time_noted(Row("")) if busy else nullcontext():
            # cuBLAS keeps a workspace for each direction. Made in a step, one could pin a large block of the cache.
            x = torch.ones(64, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
            torch.nn.Linear(64, 64, device=device, dtype=x.dtype)(x).sum().backward()


def measure(job: Job, contender: Contender, device: torch.device, steps: int, busy: bool) -> Row:
    row = Row(contender.name, tokens=job.tokens)
    with failure_noted(row):
        _measure_steps(Trainee(job, contender, device), steps, busy and device.type == "cuda", row)
    return row


def clean_up(device: torch.device) -> int:
    """Drop a job's model and the code compiled for its shapes. Return the bytes of the GPU that are still held."""
    torch.compiler.reset()
    free_memory()
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _measure_steps(trainee: Trainee, steps: int, busy: bool, row: Row) -> None:
    job, device, batches = trainee.job, trainee.device, trainee.batches(trainee.job)
    warm_passes, passes = _warm_up_passes(job, trainee.contender), 1 if job.slow else math.ceil(steps / len(batches))
    warm_s = _warm_up(trainee, batches * warm_passes, row)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    before = trainee.token_counts()
    # Beside a step of seconds the profiler costs nothing, and one more step would cost much.
    with busy_time_noted(row) if busy and job.slow else nullcontext():
        row.samples_ms = [ms / len(batches) for ms in time_each(partial(trainee.run_pass, batches), passes, device)]
    row.ms = statistics.median(row.samples_ms)
    row.warm_up_s = max(0.0, warm_s - warm_passes * len(batches) * row.ms / 1e3)
    for name, count in trainee.token_counts().items():
        setattr(row, name, round((count - before[name]) / (passes * len(batches))))
    row.report = str(trainee.report or "")
    row.recording_s = getattr(trainee.report, "recording_seconds", None) or None
    _note_memory(trainee, batches, row)
    if not trainee.last_loss.isfinite():
        raise ArithmeticError(f"the last step's loss is {trainee.last_loss.item()}")
    row.setting = trainee.proven_route()
    if busy and not job.slow:
        typical = min(range(len(batches)), key=lambda index: abs(sum(job.batches[index]) - job.tokens))
        with busy_time_noted(row):
            trainee.step(batches[typical])


def _warm_up_passes(job: Job, contender: Contender) -> int:
    passes = 1 if job.slow else math.ceil(WARM_UP_STEPS / len(job.batches))
    # The first call runs eagerly, so its size may be recorded only in the second pass.
    return contender.warmup or passes * (2 if contender.options.get("graphs") and not job.slow else 1)


def _warm_up(trainee: Trainee, batches: Sequence[Batch], row: Row) -> float:
    """Take the untimed steps, note the first one's results, and return the seconds that they all took."""
    began = time.perf_counter()
    trainee.run_pass(batches)
    trainee.last_loss.item()  # This waits for the device, and so for the optimiser's step too.
    seconds = time.perf_counter() - began
    assert trainee.first is not None
    if not all(map(math.isfinite, trainee.first)):
        raise ArithmeticError(f"the first step's loss and gradient norm are {trainee.first}")
    row.loss, row.gradient_norm = trainee.first
    return seconds


def _note_memory(trainee: Trainee, batches: Sequence[Batch], row: Row) -> None:
    if trainee.device.type != "cuda":
        row.peak_mib = trainee.peak_bytes(partial(trainee.run_pass, batches)) / MIB
        return
    row.peak_mib = torch.cuda.max_memory_allocated(trainee.device) / MIB
    row.reserved_mib = torch.cuda.max_memory_reserved(trainee.device) / MIB  # Only this counts a CUDA graph's pool.


def _norm(gradients: Sequence[Tensor]) -> float:
    norms = [torch.linalg.vector_norm(each, dtype=torch.float32) for each in gradients]
    return torch.linalg.vector_norm(torch.stack(norms)).item()


def _limit_memory(gib: float | None, device: Any) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / total) if gib else 1.0, device.index)
