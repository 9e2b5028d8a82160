"""Draw a run of `bench head`: time against memory, one panel a shape."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from logitless.bench.head.shapes import MODELS, parse_shape
from logitless.bench.results import FLOOR, OURS, Report, Result, Row
from logitless.bench.styles import STYLES

RATIO_TICKS = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64)


def draw(report: Report) -> Figure:
    """The report's first case, which is forward and backward if that was run."""
    results = next(iter(report.by_case().values()), [])
    results = [result for result in results if any(_point(row) for row in result.rows)]
    if not results:
        raise ValueError("nothing to plot: no contender was timed")
    columns = min(len(results), 2)
    lines = math.ceil(len(results) / columns)
    figure = Figure(figsize=(max(7.0, 4.8 * columns), 3.1 * lines + 1.2), dpi=150, layout="constrained")
    for index, result in enumerate(results):
        _draw_panel(figure.add_subplot(lines, columns, index + 1), result)
    legend = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    machine = f"{report.device}, torch {report.versions.get('torch', 'unknown')}"
    figure.suptitle(f"{results[0].title}, {results[0].dtype}: lower left is better\n{machine}", fontsize=11)
    return figure


def save_plot(report: Report, path: Path) -> None:
    draw(report).savefig(path)


def _point(row: Row) -> tuple[float, float] | None:
    return (row.peak_mib, row.floor_ratio) if row.peak_mib and row.floor_ratio else None


def _draw_panel(axes: Axes, result: Result) -> None:
    for best in result.best_rows():
        if best.contender != FLOOR:
            _draw_contender(axes, best, [row for row in result.rows if row.contender == best.contender])
    axes.axhline(1, color="#888888", linestyle="--", linewidth=1, label="Floor: the matmuls alone", zorder=1)
    shape = parse_shape(result.shape)
    sizes = f"N={shape.tokens}, H={shape.hidden}, V={shape.vocab}"
    axes.set_title(f"{MODELS[result.shape]}: {sizes}" if result.shape in MODELS else sizes, fontsize=10)
    _style_axes(axes)


def _draw_contender(axes: Axes, best: Row, settings: list[Row]) -> None:
    """A large marker for the fastest setting. The others may need less memory, so they are drawn too."""
    point = _point(best)
    if point is None:
        return
    label, marker, colour = STYLES.get(best.contender, (best.contender, "P", "#000000"))
    points = sorted(filter(None, map(_point, settings)))
    if len(points) > 1:
        axes.plot(*zip(*points, strict=True), color=colour, marker=marker, markersize=3.5, linewidth=1)
    # Liger's largest chunks land where torch.compile does, so that marker is larger and lies beneath.
    size, layer = {OURS: (17, 4), "compile": (11, 2.5)}.get(best.contender, (8, 3))
    axes.plot(*point, marker, color=colour, markersize=size, markeredgecolor="white", label=label, zorder=layer)


def _style_axes(axes: Axes) -> None:
    axes.set(xscale="log", yscale="log", xlabel="Peak memory above the inputs (MiB)", ylabel="Time / floor")
    axes.margins(0.1)
    low, high = axes.get_ylim()
    axes.set_yticks([tick for tick in RATIO_TICKS if low <= tick <= high])
    axes.xaxis.set_major_locator(LogLocator(base=2))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_locator(NullLocator())
    axes.tick_params(labelsize=9)
    axes.set_axisbelow(True)
    axes.grid(color="#EEEEEE")
    axes.spines[["top", "right"]].set_visible(False)
