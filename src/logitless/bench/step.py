"""Plan and run the benchmark of whole training steps, and show what it found."""

import importlib
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from logitless.bench.jobs import JOBS, Job
from logitless.bench.results import OURS, Report, Result, Row

CASE = "step"
# All start from the same weights and tokens. Rounding moves the loss by a hundredth of this.
MAX_LOSS_ERROR = 1e-2


def run_jobs(names: Sequence[str], contenders: Sequence[str], device: Any, steps: int) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")  # Importing the peers can start CUDA, which does not survive a fork.
    for name in names:
        rows = []
        for contender in contenders:
            with ProcessPoolExecutor(1, context) as pool:
                future = pool.submit(_measure, JOBS[name], contender, device, steps)
                rows.append(Row(contender, problem=repr(future.exception())) if future.exception() else future.result())
        _compare_losses(rows)
        yield Result(CASE, JOBS[name].title, name, "bf16", rows)


def _measure(job: Job, contender: str, device: Any, steps: int) -> Row:
    return importlib.import_module("logitless.bench.training").measure(job, contender, device, steps)


def _compare_losses(rows: list[Row]) -> None:
    """Against the stock model's first loss, or if that did not run, against any other peer's."""
    peers = [row for row in rows if row.loss is not None]
    peers.sort(key=lambda row: (row.contender != "stock", row.contender == OURS))
    for row in peers[1:]:
        row.errors["loss"] = abs(row.loss / peers[0].loss - 1)  # type: ignore[operator]
        if not row.errors["loss"] <= MAX_LOSS_ERROR:
            row.problem = f"wrong result: its first loss is {row.loss}, and {peers[0].contender}'s {peers[0].loss}"
            row.errors, row.loss = {}, None


def _tokens_a_second(result: Result, row: Row) -> float:
    job = JOBS[result.shape]
    return job.rows * job.length / row.ms * 1e3 if row.ms and not row.problem else 0.0


def markdown(report: Report) -> str:
    lines = [f"{report.machine()}.", "", "| Job | Contender | ms | Tokens a second | Against Liger | Peak GiB |"]
    lines.append("| --- | --- | ---: | ---: | ---: | ---: |")
    for result in report.results:
        liger = next((_tokens_a_second(result, row) for row in result.rows if row.contender == "liger"), 0)
        for index, row in enumerate(row for row in result.rows if not row.problem):
            speed, peak = _tokens_a_second(result, row), (row.peak_mib or 0) / 1024
            figures = f"{row.ms:.1f} | {speed:.0f} | {f'{speed / liger:.2f}' if liger else ''} | {peak:.2f}"
            lines.append(f"| {'' if index else result.title} | {row.contender} | {figures} |")
    failed = [(result, row) for result in report.results for row in result.rows if row.problem]
    notes = [f"- {row.contender} not timed on {result.shape}: {row.problem}" for result, row in failed]
    return "\n".join([*lines, *([""] if notes else []), *notes])


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    from logitless.bench.plot import STYLES

    figure = Figure(figsize=(9.6, 1.0 + 1.5 * -(-len(report.results) // 2)), dpi=150, layout="constrained")
    for index, result in enumerate(report.results, start=1):
        axes = figure.add_subplot(-(-len(report.results) // 2), 2, index)
        rows = [row for row in reversed(result.rows) if not row.problem]
        styles = [STYLES[{"stock": "eager"}.get(row.contender, row.contender)] for row in rows]
        speeds = [_tokens_a_second(result, row) / 1e3 for row in rows]
        bars = axes.barh([style[0] for style in styles], speeds, color=[style[2] for style in styles])
        peaks = [(row.peak_mib or 0) / 1024 for row in rows]
        axes.bar_label(bars, [f" {s:.1f}k, {p:.1f} GiB" for s, p in zip(speeds, peaks, strict=True)], fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.45 * max(speeds, default=1)))
        axes.set_title(result.title, fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Whole training steps: tokens a second, and peak memory\n{report.device}", fontsize=11)
    figure.savefig(path)
