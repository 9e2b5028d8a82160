"""Draw a run of `bench step`: for each job, logitless's fastest setting beside the fastest peer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Annotation

from logitless.bench.results import NOT_REPLAYED, OURS, Report, Result, Row
from logitless.bench.step.contenders import is_other_tree, is_under_test
from logitless.bench.styles import STYLES

OUR_COLOUR, PEER_COLOUR, FP8_HATCH = STYLES[OURS][2], "#7A8793", "//////"
PLAIN_MARK: dict[str, Any] = {"color": "black", "marker": "|", "markersize": 10, "mew": 1.5, "linestyle": ""}
# In inches. At a README's width an inch is about 100 pixels.
WIDTH, TITLES_WIDTH, BAR_HEIGHT, TOP, BOTTOM = 8.4, 2.3, 0.18, 0.8, 0.3
JOB_GAP = 0.7
"""In bars."""


@dataclass(frozen=True)
class Bar:
    row: Row
    speed: float
    """As a multiple of the job's base."""

    @property
    def ours(self) -> bool:
        return is_under_test(self.row.contender)

    @property
    def fp8(self) -> bool:
        return _is_fp8(self.row)


def choose_bars(result: Result) -> list[Bar]:
    """Return the fastest of our rows and of the peers' rows, exact and then in FP8.

    Speeds are against the exact peer or, if none was timed, against the first bar.
    """
    timed = [(row.ms, row) for row in result.rows if row.ms and not row.problem and not is_other_tree(row.contender)]
    fastest: dict[tuple[bool, bool], tuple[float, Row]] = {}
    for ms, row in sorted(timed, key=lambda each: each[0]):
        is_peer = not is_under_test(row.contender)
        fastest.setdefault((_is_fp8(row), is_peer), (ms, row))
    if not fastest:
        return []
    base_ms, _ = fastest.get((False, True), fastest[min(fastest)])
    return [Bar(row, base_ms / ms) for _, (ms, row) in sorted(fastest.items())]


def draw(report: Report) -> Figure:
    jobs = [(result, bars) for result in report.results if (bars := choose_bars(result))]
    if not jobs:
        raise ValueError("nothing to plot: no contender was timed")
    slots = sum(max(2, len(bars)) + JOB_GAP for _, bars in jobs)
    height = TOP + slots * BAR_HEIGHT + BOTTOM
    figure = Figure(figsize=(WIDTH, height), dpi=200)
    left = TITLES_WIDTH / WIDTH
    axes = figure.add_axes((left, BOTTOM / height, 0.99 - left, slots * BAR_HEIGHT / height))
    top, labels = 0.0, []
    for result, bars in jobs:
        labels += _draw_job(axes, result, bars, top)
        top += max(2, len(bars)) + JOB_GAP
    _style_axes(axes, slots, labels)
    title = f"Training speed, as a multiple of the fastest exact peer's ({report.device})"
    figure.text(0.01, 1 - 0.12 / height, title, fontsize=11, weight="bold", va="top")
    corner = 0, 1 - 0.35 / height
    figure.legend(handles=_legend(axes), loc="upper left", bbox_to_anchor=corner, ncols=4, frameon=False, fontsize=9)
    return figure


def save_plot(report: Report, path: Path) -> None:
    draw(report).savefig(path)


def _is_fp8(row: Row) -> bool:
    return "fp8" in row.contender


def _draw_job(axes: Axes, result: Result, bars: list[Bar], top: float) -> list[Annotation]:
    """Draw a job's title and bars from `top` down, and return the bars' labels."""
    axes.axhline(top, xmin=-1, color="#DDDDDD", linewidth=0.6, clip_on=False)
    first = top + JOB_GAP / 2 + 0.5
    model, _, training = result.title.partition(", ")
    for y, text, weight in (first, model, "bold"), (first + 1, training, "normal"):
        axes.annotate(text, (0.01, y), xycoords=("figure fraction", "data"), va="center", fontsize=9, weight=weight)
    plain_ms = next((row.ms for row in result.rows if row.contender == OURS and not row.problem), None)
    best = bars[0]
    if plain_ms and best.row.ms and best.row.contender != OURS:
        axes.plot(best.speed * best.row.ms / plain_ms, first, **PLAIN_MARK)
    return [_draw_bar(axes, bar, bars, first + index) for index, bar in enumerate(bars)]


def _draw_bar(axes: Axes, bar: Bar, bars: list[Bar], y: float) -> Annotation:
    """Draw one of a job's `bars`. Its label is bold if it beats its rival in the same precision."""
    colour = OUR_COLOUR if bar.ours else PEER_COLOUR
    fill, hatch = ("white", FP8_HATCH) if bar.fp8 else (colour, None)
    axes.barh(y, bar.speed, height=0.78, facecolor=fill, hatch=hatch, edgecolor=colour, linewidth=0.8)
    has_base = any(not each.ours and not each.fp8 for each in bars)
    value = f"{bar.speed:.2f}" if has_base else f"{bar.row.ms:.0f} ms, no exact peer:"
    wins = any(each.fp8 == bar.fp8 and each.speed < bar.speed for each in bars)
    return axes.annotate(
        f"{value}  {_name(bar.row)}{_memory(bar.row)}",
        (max(bar.speed, 1), y),  # Clear of the line at 1, so that a loss shows as a gap.
        xytext=(4, 0),
        textcoords="offset points",
        va="center",
        fontsize=9,
        weight="bold" if wins else "normal",
    )


def _name(row: Row) -> str:
    """Name the contender, with the options that took effect."""
    kind, *options = row.contender.split(":")
    idle = ("cap=", "warmup=", "strict=", "flatten=", *(["graphs="] if row.setting == NOT_REPLAYED else []))
    shown = [each.removeprefix("precision=").removesuffix("=True") for each in options if not each.startswith(idle)]
    return ", ".join([STYLES[kind][0], *shown, *(["flattened"] if row.setting == "flattened" else [])])


def _memory(row: Row) -> str:
    # The peak of tensors leaves out the pool of CUDA graphs.
    mib = row.reserved_mib if row.recording_s and row.setting != NOT_REPLAYED else row.peak_mib
    return f" ({mib / 1024:.1f} GiB)" if mib else ""


def _style_axes(axes: Axes, slots: float, labels: list[Annotation]) -> None:
    axes.axvline(1, color="#333333", linewidth=0.8)
    # The bars are as long as they can be with every label inside the axes.
    ends = [each.xy[0] / max(0.2, 0.98 - each.get_window_extent().width / axes.bbox.width) for each in labels]
    axes.set(xlim=(0, max(ends)), ylim=(slots, 0), yticks=[])
    axes.locator_params(axis="x", integer=True, min_n_ticks=2)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _legend(axes: Axes) -> list[Artist]:
    handles: list[Artist] = [Patch(color=OUR_COLOUR, label="logitless"), Patch(color=PEER_COLOUR, label="Peer")]
    if any(bar.get_hatch() for bar in axes.patches):
        handles.append(Patch(facecolor="white", edgecolor="#333333", hatch=FP8_HATCH, label="FP8, which is not exact"))
    if any(line.get_marker() == PLAIN_MARK["marker"] for line in axes.lines):
        handles.append(Line2D([], [], label="logitless with no options", **PLAIN_MARK))
    return handles
