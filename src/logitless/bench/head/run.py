"""Plan and run the head's benchmark: which cases, at which shapes, against whom."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

from logitless.bench.failures import failure_noted
from logitless.bench.head.cases import CASES, Case, every_shape
from logitless.bench.head.measure import measure
from logitless.bench.head.shapes import CPU_SHAPE, NAMED, Shape, parse_shape
from logitless.bench.results import FLOOR, Result, Row

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# A CPU run should take seconds. Most CPUs emulate 16-bit matmuls, and compiling alone takes longer than the rest.
CPU_CASES = ("train", "frozen", "eval", "ignored")
SLOW_ON_CPU = ("compile",)


@dataclass(frozen=True)
class Job:
    case: Case
    shape: Shape
    dtype: torch.dtype
    contenders: tuple[str, ...]
    rounds: int


def plan(
    device: torch.device,
    *,
    cases: Sequence[str] = (),
    shapes: Sequence[str] = (),
    contenders: Sequence[str] = (),
    dtype: str | None = None,
    rounds: int | None = None,
) -> list[Job]:
    """List the jobs in running order. Whatever is left out takes the device's default."""
    gpu = device.type == "cuda"
    _require_known("case", cases, CASES)
    _require_known("contender", contenders, dict.fromkeys(name for case in CASES.values() for name in case.contenders))
    if rounds is not None and rounds < 1:
        raise ValueError(f"rounds must be at least 1, not {rounds}")
    sizes = list(dict.fromkeys(map(parse_shape, shapes))) or (list(NAMED.values()) if gpu else [CPU_SHAPE])
    usual = DTYPES[dtype or ("bf16" if gpu else "fp32")]
    jobs = [
        Job(case, shape, case.dtype or usual, _contenders(case, contenders, gpu), rounds or case.rounds)
        for case in CASES.values()
        if case.name in (cases or (CASES if gpu else CPU_CASES))
        for shape in case.shapes(sizes)
    ]
    # Finish one shape before the next, so that its reference is computed once.
    return sorted(jobs, key=lambda job: sizes.index(job.shape) if job.case.shapes is every_shape else len(sizes))


def run_jobs(jobs: Sequence[Job], device: torch.device) -> Iterator[Result]:
    held = inputs = reference = None
    for job in jobs:
        case = job.case
        wanted = (case.inputs, case.reference, job.shape, job.dtype)
        setup = Row(FLOOR)
        if held != wanted:
            held = inputs = reference = None  # Free the old tensors before making the new.
            with failure_noted(setup):
                inputs = case.inputs(job.shape, job.dtype, device)
                reference = case.reference(inputs)
                held = wanted
        if inputs is None or reference is None:
            rows = [Row(name, problem=f"no inputs or reference: {setup.problem}") for name in job.contenders]
        else:
            rows = measure(case, inputs, reference, job.contenders, job.rounds)
        dtype = next(name for name, value in DTYPES.items() if value == job.dtype)
        yield Result(case.name, case.title, job.shape.name, dtype, rows)


def _contenders(case: Case, asked: Sequence[str], gpu: bool) -> tuple[str, ...]:
    if asked:
        return tuple(name for name in case.contenders if name in asked)
    return tuple(name for name in case.default_contenders if gpu or name not in SLOW_ON_CPU)


def _require_known(kind: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
