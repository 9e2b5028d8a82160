"""The `logitless bench` command line. Heavy imports wait until a benchmark runs, so that `--help` is quick."""

import argparse
import math
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from logitless.bench import results
from logitless.bench.machine import choose_device, empty_report
from logitless.bench.step import jobs
from logitless.bench.step import run as step
from logitless.bench.step import table as step_table
from logitless.bench.step.contenders import DEFAULT_KINDS, KINDS, Contender, is_under_test, parse_contender
from logitless.bench.table import markdown, print_tables

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
PLOT_HELP = "draw the run, as .png, .svg or .pdf"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="benchmark", required=True)
    _add_head(commands.add_parser("head", help="time, memory and error of the fused loss, beside its peers"))
    _add_step(commands.add_parser("step", help="tokens a second and peak memory of whole training steps"))
    _add_longest(
        commands.add_parser("longest", help="the longest sequence that trains on one card, with checkpointing")
    )
    layers = commands.add_parser("layers", help="each layer kernel against a plain copy and Liger's; needs a GPU")
    layers.add_argument("--json", type=Path, metavar="FILE", help="save every figure")
    show = commands.add_parser("show", help="print a saved run as Markdown tables, and redraw its plot")
    show.add_argument("file", type=Path, help="written by --json")
    show.add_argument("--jobs", nargs="+", default=[], metavar="NAME", help="only these jobs of `step`, in this order")
    show.add_argument("--plot", type=Path, metavar="FILE", help=PLOT_HELP)


def run(args: argparse.Namespace) -> int:
    """Exit with 2 for a bad argument, and with 1 if logitless itself failed. A peer's failure is only reported."""
    commands = {"head": _head, "step": _step, "longest": _longest, "layers": _layers, "show": _show}
    try:
        return commands[args.benchmark](args)
    except (ValueError, OSError) as error:
        print(f"logitless bench: {error}", file=sys.stderr)
        return 2


def _add_head(parser: argparse.ArgumentParser) -> None:
    lists = {
        "--cases": "train, frozen, eval, tight, sft, entropy, log-probs, log-probs-frozen, divergence, ignored, fp16, "
        "small, scaling (default: all; on a CPU train, frozen, eval and ignored). "
        "small is the first shape with 1024 tokens; scaling is that shape with 1, 8 and 10 times its tokens",
        "--shapes": "A, B, C, D, or tokens, hidden size and vocabulary as NxHxV (default: A to D; one small on a CPU)",
        "--contenders": "logitless, logitless-fp8, eager, compile, liger, liger-best, torch-chunked, cce, trl, in "
        "every chosen case that has them (default: each case's own). The floor always runs",
    }
    for flag, text in lists.items():
        parser.add_argument(flag, nargs="+", default=[], metavar="NAME", help=text)
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: the GPU if there is one")
    parser.add_argument("--dtype", choices=("bf16", "fp16", "fp32"), help="default: bf16 on a GPU, fp32 on a CPU")
    parser.add_argument("--rounds", type=int, help="timed samples of each contender (default: 5; 3 in scaling)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every figure, rewritten after each case")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=PLOT_HELP)


def _add_jobs(parser: argparse.ArgumentParser, default_jobs: str, default_contenders: str) -> None:
    lists = {
        "--jobs": f"{', '.join(jobs.JOBS)}, or a pattern such as 'qwen7b-*' (default: {default_jobs}; tiny on a CPU)",
        "--contenders": f"{', '.join(KINDS)} (default: {default_contenders}; on a CPU the first two). Options follow "
        "colons, as in logitless:precision=fp8:jobs=1b+7b. Any takes jobs, flatten, checkpointing, cap (GiB) and "
        "warmup (passes); liger takes chunk_mem_const; logitless takes tree=PATH and the arguments of its patch",
    }
    for flag, text in lists.items():
        parser.add_argument(flag, nargs="+", default=[], metavar="NAME", help=text)
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: the GPU if there is one")
    parser.add_argument("--shrink", action="store_true", help="tiny models and short rows, to try a command line")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every figure, rewritten as the run goes on")


def _add_step(parser: argparse.ArgumentParser) -> None:
    _add_jobs(parser, ", ".join(jobs.SHORT_NAMES.values()), "the first five")
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each contender (default: 5)")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="the most that a contender may take on a job")
    parser.add_argument("--no-busy", dest="busy", action="store_false", help="do not profile the GPU's busy time")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=PLOT_HELP)


def _add_longest(parser: argparse.ArgumentParser) -> None:
    _add_jobs(parser, "llama1b-full", "the first three")
    parser.add_argument("--gib", type=float, help="the most memory that a step may hold (default: the whole card)")


def _head(args: argparse.Namespace) -> int:
    from logitless.bench.head import run as head

    device = choose_device(args.device)
    names = {flag: _split(getattr(args, flag)) for flag in ("cases", "shapes", "contenders")}
    planned = head.plan(device, dtype=args.dtype, rounds=args.rounds, **names)
    _require_package("rich")
    _check_output(args.json)
    _check_plot(args.plot)
    report = _collect(head.run_jobs(planned, device), len(planned), empty_report(device), args.json)
    print_tables(report)
    _plot(report, args.plot)
    return _status(report)


def _step(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise ValueError(f"steps must be at least 1, not {args.steps}")
    if args.timeout is not None and not 0 < args.timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {args.timeout}")
    chosen, contenders, device, report = _chosen_jobs(args, jobs.GPU_JOBS, DEFAULT_KINDS)
    _check_plot(args.plot)
    settings = step.Settings(device, args.steps, args.busy, args.timeout)
    _collect(step.run_jobs(chosen, contenders, settings), len(chosen), report, args.json)
    print(_markdown(report))
    _plot(report, args.plot)
    return _status(report)


def _longest(args: argparse.Namespace) -> int:
    if args.gib is not None and not 0 < args.gib < math.inf:
        raise ValueError(f"gib must be a positive number, not {args.gib}")
    chosen, contenders, device, report = _chosen_jobs(args, ("1b",), DEFAULT_KINDS[:3])
    if device.type != "cuda" and args.gib is None:
        raise ValueError("on a CPU --gib is needed, such as --gib 0.01: the search would use up the machine's memory")
    total = sum(each.runs(name) for name in chosen for each in contenders)
    _collect(step.run_longest(chosen, contenders, device, args.gib), total, report, args.json)
    print(_markdown(report))
    return _status(report)


def _chosen_jobs(
    args: argparse.Namespace, gpu_jobs: Sequence[str], gpu_contenders: Sequence[str]
) -> tuple[dict[str, jobs.Job], list[Contender], Any, results.Report]:
    """Return the jobs that some contender runs, the contenders, the device and an empty report."""
    device = choose_device(args.device)
    gpu = device.type == "cuda"
    written = _split(args.contenders) or (gpu_contenders if gpu else DEFAULT_KINDS[:2])
    contenders = [parse_contender(text) for text in dict.fromkeys(written)]
    chosen = jobs.choose_jobs(_split(args.jobs) or (gpu_jobs if gpu else jobs.CPU_JOBS))
    for each in contenders:
        if not any(map(each.runs, chosen)):
            raise ValueError(f"contender {each.name!r} has none of the run's jobs: {', '.join(chosen)}")
    chosen = {
        name: job.shrunken() if args.shrink else job
        for name, job in chosen.items()
        if any(each.runs(name) for each in contenders)
    }
    _require_package("peft")
    _check_output(args.json)
    return chosen, contenders, device, empty_report(device, ("transformers", "peft", "bitsandbytes", "torchao"))


def _layers(args: argparse.Namespace) -> int:
    from logitless.bench import layers

    device = choose_device("cuda")
    _check_output(args.json)
    report = _collect(layers.run(device), len(layers.KERNELS), empty_report(device, ()), args.json)
    print(_markdown(report))
    return _status(report)


def _collect(found: Iterator[results.Result], total: int, report: results.Report, path: Path | None) -> results.Report:
    began = time.monotonic()
    for result in found:
        if not report.results or result is not report.results[-1]:  # One that has gained a row comes again.
            report.results.append(result)
            count = len(report.results)
            print(f"[{count}/{total}] {result.case} {result.shape}, {time.monotonic() - began:.0f} s", file=sys.stderr)
        if path:
            results.save(report, path)
    return report


def _status(report: results.Report) -> int:
    return int(any(_is_our_fault(row) for result in report.results for row in result.rows))


def _is_our_fault(row: results.Row) -> bool:
    return is_under_test(row.contender) and bool(row.problem) and not row.unavailable


def _show(args: argparse.Namespace) -> int:
    _check_plot(args.plot)
    report = results.load(args.file)
    if args.jobs:
        chosen = jobs.choose_jobs(_split(args.jobs))
        report.results = [result for name in chosen for result in report.results if result.shape == name]
        if not report.results:
            raise ValueError(f"{str(args.file)!r} has none of the jobs {', '.join(chosen)}")
    print(_markdown(report))
    _plot(report, args.plot)
    return 0


def _markdown(report: results.Report) -> str:
    if "layers" in report.by_case():
        from logitless.bench import layers

        return layers.markdown(report)
    if step.LONGEST in report.by_case():
        return step_table.longest_markdown(report)
    return (step_table.markdown if step.CASE in report.by_case() else markdown)(report)


def _plot(report: results.Report, path: Path | None) -> None:
    if path is None:
        return
    if other := report.by_case().keys() & {step.LONGEST, "layers"}:
        raise ValueError(f"a run of `bench {other.pop()}` has no plot")
    from logitless.bench.head import plot as head_plot
    from logitless.bench.step import plot as step_plot

    (step_plot if step.CASE in report.by_case() else head_plot).save_plot(report, path)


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
