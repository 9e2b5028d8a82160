"""Plan and run the benchmarks of whole training steps, and show what they found."""

import importlib
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from logitless.bench.results import OURS, Report, Result, Row
from logitless.bench.step.jobs import JOBS, Job

CASE, LONGEST = "step", "longest"
# All start from the same weights and tokens. Rounding moves the loss by a hundredth of this.
MAX_LOSS_ERROR = 1e-2


def run_jobs(names: Sequence[str], contenders: Sequence[str], device: Any, steps: int) -> Iterator[Result]:
    with ExitStack() as stack:
        pools = {contender: stack.enter_context(_new_process()) for contender in contenders}
        # Importing takes longer than measuring, so all do that at once.
        wait([pool.submit(_load, "training") for pool in pools.values()])
        for name in names:
            rows = []
            for contender in contenders:
                rows.append(_measure_in(pools[contender], "training", JOBS[name], contender, device, steps))
                if rows[-1].problem:  # The process may be dead, or still hold the model.
                    pools[contender].shutdown()
                    pools[contender] = stack.enter_context(_new_process())
            _compare_losses(rows)
            yield Result(CASE, JOBS[name].title, name, "bf16", rows)


def run_longest(names: Sequence[str], contenders: Sequence[str], device: Any, gib: float | None) -> Iterator[Result]:
    for name in names:
        # One at a time: each can take minutes, and a waiting process may hold some of the card's memory.
        for contender in contenders:
            with _new_process() as pool:
                row = _measure_in(pool, "longest", JOBS[name], contender, device, gib)
            yield Result(LONGEST, JOBS[name].title, name, "bf16", [row])


def _new_process() -> ProcessPoolExecutor:
    """Each contender has its own, since Liger patches whole classes. Spawned, as CUDA does not survive a fork."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _measure_in(pool: ProcessPoolExecutor, module: str, job: Job, contender: str, *rest: Any) -> Row:
    try:
        return pool.submit(_measure, module, job, contender, *rest).result()
    except Exception as error:
        return Row(contender, problem=repr(error))


def _load(module: str) -> None:
    importlib.import_module(f"logitless.bench.step.{module}")


def _measure(module: str, *arguments: Any) -> Row:
    return importlib.import_module(f"logitless.bench.step.{module}").measure(*arguments)


def _compare_losses(rows: list[Row]) -> None:
    """Against the stock model's first loss, or if that did not run, against any other peer's."""
    peers = [row for row in rows if row.loss is not None]
    peers.sort(key=lambda row: (row.contender != "stock", row.contender.startswith(OURS)))
    for row in peers[1:]:
        row.errors["loss"] = abs(row.loss / peers[0].loss - 1)  # type: ignore[operator]
        if not row.errors["loss"] <= MAX_LOSS_ERROR:
            row.problem = f"wrong result: its first loss is {row.loss}, and {peers[0].contender}'s {peers[0].loss}"
            row.errors, row.loss, row.unavailable = {}, None, False


def _tokens_a_second(result: Result, row: Row) -> float:
    job = JOBS[result.shape]
    return job.rows * job.length / row.ms * 1e3 if row.ms and not row.problem else 0.0


def _peak_gib(row: Row) -> str:
    gib = (row.peak_mib or 0) / 1024
    return f"{gib:.2f}" if gib >= 1 else f"{gib:.2g}"


def markdown(report: Report) -> str:
    lines = [f"{report.machine()}.", "", "| Job | Contender | ms | Tokens a second | Against Liger | Peak GiB |"]
    lines.append("| --- | --- | ---: | ---: | ---: | ---: |")
    for result in report.results:
        liger = next((_tokens_a_second(result, row) for row in result.rows if row.contender == "liger"), 0)
        for index, row in enumerate(row for row in result.rows if not row.problem):
            speed, peak = _tokens_a_second(result, row), _peak_gib(row)
            figures = f"{row.ms:.1f} | {speed:.0f} | {f'{speed / liger:.2f}' if liger else ''} | {peak}"
            lines.append(f"| {'' if index else result.title} | {row.contender} | {figures} |")
    return "\n".join([*lines, *_problems(report, "not timed")])


def longest_markdown(report: Report) -> str:
    lines = [f"{report.machine()}.", "", "| Job, with checkpointing | Contender | Longest sequence | Peak GiB |"]
    lines.append("| --- | --- | ---: | ---: |")
    for result in report.results:
        for row in (row for row in result.rows if not row.problem):
            lines.append(f"| {result.title} | {row.contender} | {row.tokens} | {_peak_gib(row)} |")
    return "\n".join([*lines, *_problems(report, "not measured")])


def _problems(report: Report, outcome: str) -> list[str]:
    failed = [(result, row) for result in report.results for row in result.rows if row.problem]
    notes = [f"- {row.contender} {outcome} on {result.shape}: {row.problem}" for result, row in failed]
    return ["", *notes] if notes else []


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    from logitless.bench.plot import STYLES

    figure = Figure(figsize=(11, 1.0 + 1.7 * -(-len(report.results) // 2)), dpi=150, layout="constrained")
    for index, result in enumerate(report.results, start=1):
        axes = figure.add_subplot(-(-len(report.results) // 2), 2, index)
        rows = [row for row in reversed(result.rows) if not row.problem]
        styles = [STYLES[row.contender] for row in rows]
        speeds = [_tokens_a_second(result, row) / 1e3 for row in rows]
        bars = axes.barh([style[0] for style in styles], speeds, color=[style[2] for style in styles])
        peaks = [(row.peak_mib or 0) / 1024 for row in rows]
        axes.bar_label(bars, [f" {s:.1f}k, {p:.1f} GiB" for s, p in zip(speeds, peaks, strict=True)], fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.5 * max(speeds, default=1)))
        axes.set_title(result.title, fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Whole training steps: tokens a second, and peak memory\n{report.device}", fontsize=11)
    figure.savefig(path)
