"""The `logitless bench` command line. Heavy imports wait until a benchmark runs, so that `--help` is quick."""

import argparse
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from logitless.bench import results
from logitless.bench.table import markdown, print_tables

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
PLOT_HELP = "draw time against memory, as .png, .svg or .pdf"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="benchmark", required=True)
    _add_head(commands.add_parser("head", help="time, memory and error of the fused loss, beside its peers"))
    show = commands.add_parser("show", help="print a saved run as Markdown tables, and redraw its plot")
    show.add_argument("file", type=Path, help="written by --json")
    show.add_argument("--plot", type=Path, metavar="FILE", help=PLOT_HELP)


def run(args: argparse.Namespace) -> int:
    """Exit with 2 for a bad argument, and with 1 if logitless itself failed. A peer's failure is only reported."""
    try:
        return {"head": _head, "show": _show}[args.benchmark](args)
    except (ValueError, OSError) as error:
        print(f"logitless bench: {error}", file=sys.stderr)
        return 2


def _add_head(parser: argparse.ArgumentParser) -> None:
    lists = {
        "--cases": "train, frozen, eval, tight, sft, entropy, log-probs, log-probs-frozen, divergence, ignored, fp16, "
        "small, scaling (default: all; on a CPU train, frozen, eval and ignored). "
        "small is the first shape with 1024 tokens; scaling is that shape with 1, 8 and 10 times its tokens",
        "--shapes": "A, B, C, D, or tokens, hidden size and vocabulary as NxHxV (default: A to D; one small on a CPU)",
        "--contenders": "logitless, eager, compile, liger, liger-best, torch-chunked, cce, trl, in every chosen "
        "case that has them (default: each case's own). The floor always runs",
    }
    for flag, text in lists.items():
        parser.add_argument(flag, nargs="+", default=[], metavar="NAME", help=text)
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: the GPU if there is one")
    parser.add_argument("--dtype", choices=("bf16", "fp16", "fp32"), help="default: bf16 on a GPU, fp32 on a CPU")
    parser.add_argument("--rounds", type=int, help="timed samples of each contender (default: 5; 3 in scaling)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every figure, rewritten after each case")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=PLOT_HELP)


def _head(args: argparse.Namespace) -> int:
    from logitless.bench import head

    device = head.choose_device(args.device)
    names = {flag: _split(getattr(args, flag)) for flag in ("cases", "shapes", "contenders")}
    jobs = head.plan(device, dtype=args.dtype, rounds=args.rounds, **names)
    _require_package("rich")
    _check_output(args.json)
    _check_plot(args.plot)
    report, began = head.empty_report(device), time.monotonic()
    for count, result in enumerate(head.run_jobs(jobs, device), start=1):
        report.results.append(result)
        if args.json:
            results.save(report, args.json)
        print(f"[{count}/{len(jobs)}] {result.case} {result.shape}, {time.monotonic() - began:.0f} s", file=sys.stderr)
    print_tables(report)
    _plot(report, args.plot)
    return int(any(row.problem for result in report.results for row in result.rows if row.contender == results.OURS))


def _show(args: argparse.Namespace) -> int:
    _check_plot(args.plot)
    report = results.load(args.file)
    print(markdown(report))
    _plot(report, args.plot)
    return 0


def _plot(report: results.Report, path: Path | None) -> None:
    if path is not None:
        from logitless.bench.plot import save_plot

        save_plot(report, path)


def _split(values: list[str]) -> list[str]:
    return [name for value in values for name in value.split(",") if name]


def _check_output(path: Path | None) -> None:
    """Better to hear of a bad path before minutes of measuring than after."""
    if path is not None and path.is_dir():
        raise ValueError(f"cannot write {str(path)!r}: it is a folder")
    if path is not None and not path.parent.is_dir():
        raise ValueError(f"cannot write {str(path)!r}: there is no folder {str(path.parent)!r}")


def _check_plot(path: Path | None) -> None:
    if path is None:
        return
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"cannot plot to {str(path)!r}: the name must end in {', '.join(PLOT_SUFFIXES)}")
    _check_output(path)
    _require_package("matplotlib")


def _require_package(name: str) -> None:
    if find_spec(name) is None:
        raise ValueError(f"{name} is not installed; it comes with logitless's bench extra")
