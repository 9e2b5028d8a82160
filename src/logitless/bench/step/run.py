"""Run the benchmarks of whole training steps: contenders take turns on the device, each in its own process."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import torch

from logitless.bench.results import OURS, Result, Row
from logitless.bench.step.contenders import Contender, is_under_test
from logitless.bench.step.jobs import Job
from logitless.bench.step.process import Process, ProcessFailed

CASE, LONGEST = "step", "longest"
# All start from the same weights and tokens. Rounding moves the loss by a hundredth of its limit. The norm's limit
# leaves room for FP8 and for another dropout mask.
MAX_ERRORS = {"loss": 1e-2, "gradient_norm": 0.2}
# cuBLAS keeps its workspaces. Much more than those would count in the next job's peak, or leave others short.
MAX_HELD_BYTES = 2**29
START_TIMEOUT_S = 600


@dataclass(frozen=True)
class Settings:
    device: torch.device
    steps: int = 5
    busy: bool = True
    timeout: float | None = None
    """The seconds that one contender may take on one job."""


class Runner:
    """Serves a contender's jobs from one process, and starts another only when a job has spoilt it."""

    def __init__(self, contender: Contender, jobs: Mapping[str, Job], settings: Settings) -> None:
        self.contender, self.settings = contender, settings
        self.jobs = {name: job for name, job in jobs.items() if contender.runs(name)}
        self.start_problem = ""
        self._start()

    def wait_until_ready(self) -> None:
        try:
            self.process.result(self.ready, START_TIMEOUT_S)
        except ProcessFailed as error:
            self.start_problem = self.start_problem or f"could not start: {error}"

    def measure(self, name: str) -> Row:
        job, settings = self.jobs.pop(name), self.settings
        self.wait_until_ready()
        if self.start_problem:  # Another process would take as long to fail in the same way.
            return Row(self.contender.name, problem=self.start_problem)
        arguments = job, self.contender, settings.device, settings.steps, settings.busy
        row = _row_from(self.process, self.contender, settings.timeout, "training.measure", *arguments)
        if not self.jobs or (row.problem and not row.unavailable) or not self._cleans_up():
            self.close()
            if self.jobs:
                self._start()
        return row

    def close(self) -> None:
        self.process.close()

    def _start(self) -> None:
        self.process = Process(self.contender.tree)
        arguments = list(self.jobs.values()), self.contender, self.settings.device, self.settings.busy
        self.ready = self.process.submit("training.prepare", *arguments)

    def _cleans_up(self) -> bool:
        try:
            call = self.process.submit("training.clean_up", self.settings.device)
            return self.process.result(call, self.settings.timeout) <= MAX_HELD_BYTES
        except ProcessFailed:
            return False


def run_jobs(jobs: Mapping[str, Job], contenders: Sequence[Contender], settings: Settings) -> Iterator[Result]:
    """Yield a job's result each time that it gains a row, so that a run which is cut short loses none."""
    with ExitStack() as stack:
        # Importing takes longer than measuring, so all do that at once, and are done before anything is timed.
        runners = [stack.enter_context(closing(Runner(each, jobs, settings))) for each in contenders]
        for runner in runners:
            runner.wait_until_ready()
        for name, job in jobs.items():
            result = Result(CASE, job.title, name, "bf16", [])
            turns = [runner for runner in runners if name in runner.jobs]
            for runner in turns:
                began = time.monotonic()
                result.rows.append(runner.measure(name))
                _announce(name, result.rows[-1], time.monotonic() - began)
                if runner is turns[-1]:
                    compare_first_steps(result.rows)
                yield result


def run_longest(
    jobs: Mapping[str, Job], contenders: Sequence[Contender], device: torch.device, gib: float | None
) -> Iterator[Result]:
    for name, job in jobs.items():
        # One at a time: each can take minutes, and a waiting process may hold some of the card's memory.
        for contender in (each for each in contenders if each.runs(name)):
            with closing(Process(contender.tree)) as process:
                row = _row_from(process, contender, None, "longest.measure", job, contender, device, gib)
            yield Result(LONGEST, job.title, name, "bf16", [row])


def compare_first_steps(rows: Sequence[Row]) -> None:
    """Hold each row to the stock model's loss and gradient norm or, if that did not run, to the nearest thing."""
    ran = [row for row in rows if row.loss is not None]
    ran.sort(key=lambda row: _distance_from_stock(row.contender))
    for row in ran[1:]:
        for name, limit in MAX_ERRORS.items():
            value, expected = getattr(row, name), getattr(ran[0], name)
            row.errors[name] = abs(value / expected - 1)
            if row.errors[name] > limit:
                what = name.replace("_", " ")
                row.problem = f"wrong result: its first {what} is {value}, and {ran[0].contender}'s {expected}"
                row.unavailable = False


def _distance_from_stock(name: str) -> tuple[bool, ...]:
    return name != "stock", is_under_test(name), "fp8" in name, name.startswith(OURS), ":" in name


def _row_from(process: Process, contender: Contender, timeout: float | None, function: str, *arguments: object) -> Row:
    try:
        return process.result(process.submit(function, *arguments), timeout)
    except ProcessFailed as error:
        return Row(contender.name, problem=str(error))


def _announce(job: str, row: Row, seconds: float) -> None:
    outcome = "; ".join(filter(None, [f"{row.ms:.1f} ms" if row.ms else "", row.problem]))
    print(f"{job}, {row.contender}: {outcome} (took {seconds:.0f} s)", file=sys.stderr, flush=True)
