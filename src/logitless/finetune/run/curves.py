"""The logged losses and gradient norms, and their plot."""

import importlib.util
from pathlib import Path
from typing import Any

History = list[dict[str, Any]]


def logged(history: History, key: str) -> list[tuple[int, float]]:
    return [(entry["step"], entry[key]) for entry in history if entry.get(key) is not None]


def plot_curves(history: History, file: Path) -> str:
    """Returns a line that says what came of it."""
    if importlib.util.find_spec("matplotlib") is None:
        return "No plot, because matplotlib is not installed."
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 6), layout="constrained")
    losses, norms = figure.subplots(2, sharex=True)
    lines = (
        (losses, "loss", "training", ".-"),
        (losses, "eval_loss", "held out", "o--"),
        (norms, "grad_norm", "", ".-"),
    )
    for axes, key, label, style in lines:
        if points := logged(history, key):
            axes.plot(*zip(*points, strict=True), style, label=label)
    is_positive = any(0 < norm < float("inf") for _, norm in logged(history, "grad_norm"))
    losses.set(ylabel="Loss")
    norms.set(ylabel="Gradient norm, before clipping", xlabel="Step", yscale="log" if is_positive else "linear")
    norms.xaxis.set_major_locator(MaxNLocator(integer=True))
    if losses.lines:
        losses.legend()
    figure.savefig(file, dpi=120)
    return f"Loss and gradient norm: {file}"
