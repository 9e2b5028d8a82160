"""A report as one table a case, for the terminal or as Markdown."""

from collections.abc import Sequence
from typing import Literal

from logitless.bench.results import Report, Result, Row

LEGEND = (
    "Peak is the memory above the inputs; scratch is that less the gradients. "
    "Errors are relative L2, but for log_probs and entropy the largest of any token."
)
TEXT_COLUMNS = 2


def print_tables(report: Report) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    # Squeezing the columns into a narrow terminal or a pipe would cut digits off.
    console = Console(width=160, markup=False, highlight=False)
    for results in report.by_case().values():
        header, *body = _cells(results)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
        for index, name in enumerate(header):
            table.add_column(name if index < TEXT_COLUMNS else f" {name}", justify=_side(index))
        for cells in body:
            table.add_row(*cells)
        console.print(f"\n{_title(results)}", style="bold")
        console.print(table)
        for line in _problems(results):
            console.print(line, soft_wrap=True)
    console.print(f"\n{LEGEND}\n{report.machine()}", soft_wrap=True)


def markdown(report: Report) -> str:
    blocks = [f"{report.machine()}.\n{LEGEND}"]
    for results in report.by_case().values():
        header, *body = _cells(results)
        rule = ["---" if _side(index) == "left" else "---:" for index in range(len(header))]
        blocks.append(f"### {_title(results)}")
        blocks.append("\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *body)))
        blocks.append("\n".join(f"- {line}" for line in _problems(results)))
    return "\n\n".join(filter(None, blocks))


def _side(column: int) -> Literal["left", "right"]:
    return "left" if column < TEXT_COLUMNS else "right"


def _title(results: Sequence[Result]) -> str:
    return f"{results[0].title} ({results[0].dtype})"


def _cells(results: Sequence[Result]) -> list[list[str]]:
    """The header, then a line for each contender that has a time."""
    measured = list(dict.fromkeys(name for result in results for row in result.rows for name in row.errors))
    errors = [name for name in measured if name != "loss"] or measured
    lines = [["Shape", "Contender", "ms", "x floor", "Peak MiB", "Scratch MiB", *(f"{name} error" for name in errors)]]
    for result in results:
        timed = [row for row in result.best_rows() if not row.problem]
        lines += [["" if index else result.shape, *_row_cells(row, errors)] for index, row in enumerate(timed)]
    return lines


def _row_cells(row: Row, errors: Sequence[str]) -> list[str]:
    memory = ".0f" if (row.peak_mib or 0) >= 10 else ".2f"
    numbers = [(row.ms, ".2f"), (row.floor_ratio, ".3f"), (row.peak_mib, memory), (row.scratch_mib, memory)]
    numbers += [(row.errors.get(name), ".1e") for name in errors]
    name = f"{row.contender} ({row.setting})" if row.setting else row.contender
    return [name, *("" if value is None else format(value, spec) for value, spec in numbers)]


def _problems(results: Sequence[Result]) -> list[str]:
    shapes: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for row in result.best_rows():
            if row.problem:
                shapes.setdefault((row.contender, row.problem), []).append(result.shape)
    return [f"{name} not timed at {', '.join(where)}: {problem}" for (name, problem), where in shapes.items()]
