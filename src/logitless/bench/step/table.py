"""Show what `bench step` and `bench longest` found."""

from logitless.bench.results import NOT_REPLAYED, Report, Result, Row
from logitless.bench.step.contenders import is_other_tree
from logitless.bench.step.jobs import choose_jobs

_SHOWN = "flattened", NOT_REPLAYED


def markdown(report: Report) -> str:
    """Make one table of all jobs, without the columns that no row fills."""
    baseline, cells = _baseline(report), []
    for result in report.results:
        timed = [row for row in result.rows if not row.problem]
        baseline_ms = next((row.ms for row in timed if row.contender == baseline), None)
        for index, row in enumerate(timed):
            cells.append(
                {
                    "Job": "" if index else result.title,
                    "Contender": f"{row.contender} ({row.setting})" if row.setting in _SHOWN else row.contender,
                    "ms": f"{row.ms:.1f}",
                    "GPU busy, ms": f"{row.busy_ms:.1f}" if row.busy_ms else "",
                    "Tokens a second": f"{_tokens_a_second(result, row):.0f}",
                    f"Speed / {baseline}": f"{baseline_ms / row.ms:.2f}" if baseline_ms and row.ms else "",
                    "Peak GiB": _gib(row.peak_mib),
                    "Reserved GiB": _gib(row.reserved_mib),
                    "Warm-up, s": "" if row.warm_up_s is None else f"{row.warm_up_s:.1f}",
                    "Of that recording, s": f"{row.recording_s:.1f}" if row.recording_s else "",
                    "Tokens computed": f"{row.tokens_computed} of {row.tokens_given}" if row.tokens_given else "",
                }
            )
    columns = [name for name in (cells[0] if cells else ()) if any(line[name] for line in cells)]
    rule = ["---" if name in ("Job", "Contender") else "---:" for name in columns]
    table = [columns, rule, *([line[name] for name in columns] for line in cells)] if cells else []
    lines = [f"{report.machine()}.", "", *(f"| {' | '.join(line)} |" for line in table)]
    return "\n".join([*lines, *_problems(report, "not timed")])


def _baseline(report: Report) -> str:
    """Choose whom speeds are compared with: another logitless if one ran, or else Liger, or else the stock model."""
    timed = [row.contender for result in report.results for row in result.rows if not row.problem]
    peers = [name for name in ("liger-best", "liger") if name in timed]
    return next(iter([*filter(is_other_tree, timed), *peers]), "stock")


def _tokens_a_second(result: Result, row: Row) -> float:
    tokens = row.tokens or next(iter(choose_jobs([result.shape]).values())).tokens  # Earlier runs saved no count.
    return tokens / row.ms * 1e3 if row.ms else 0.0


def _gib(mib: float | None) -> str:
    if mib is None:
        return ""
    return f"{mib / 1024:.2f}" if mib >= 1024 else f"{mib / 1024:.2g}"


def longest_markdown(report: Report) -> str:
    lines = [f"{report.machine()}.", "", "| Job, with checkpointing | Contender | Longest sequence | Peak GiB |"]
    lines.append("| --- | --- | ---: | ---: |")
    for result in report.results:
        for row in (row for row in result.rows if not row.problem):
            lines.append(f"| {result.title} | {row.contender} | {row.tokens} | {_gib(row.peak_mib)} |")
    return "\n".join([*lines, *_problems(report, "not measured")])


def _problems(report: Report, outcome: str) -> list[str]:
    failed = [(result, row) for result in report.results for row in result.rows if row.problem]
    notes = [f"- {row.contender} {outcome} on {result.shape}: {row.problem}" for result, row in failed]
    return ["", *notes] if notes else []
