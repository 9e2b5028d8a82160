"""The `logitless` command. A subcommand imports its libraries when it runs, so `--help` and `env` need only torch."""

import argparse
import contextlib
import dataclasses
import importlib.util
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from logitless import env
from logitless.bench import command as bench
from logitless.finetune.errors import InputError, printable

if TYPE_CHECKING:
    from logitless.finetune.config import Config

EXTRA_MODULES = {
    "train": ("transformers", "accelerate", "datasets", "jinja2", "pathspec", "peft", "yaml", "rich"),
    "bench": ("rich",),
}
EXTRAS = {"train": "train", "check": "train", "bench": "bench"}
# The config's own list cannot be imported without the train extra.
ENGINES = ("auto", "fsdp", "zero2", "zero3", "ulysses")


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot spell must not end a run.
    try:
        require_extra(args.command)
        return args.run(args)
    except InputError as error:
        if args.command == "check" and args.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        print(f"logitless {args.command}: error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"logitless {args.command}: interrupted", file=sys.stderr)
        return 130


def build_parser() -> argparse.ArgumentParser:
    # Without abbreviations, a new flag cannot break a command line that works today.
    parser = argparse.ArgumentParser(
        prog="logitless", description="Train language models without building the logits.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"logitless {env.installed_version('logitless')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    train = add_command("train", "fine-tune a causal language model; also runs under torchrun")
    check = add_command("check", "find what would ruin a run, with no GPU; exits with 1 on an error")
    for command in (train, check):
        command.add_argument("config", type=Path, metavar="CONFIG.yaml", help="names the model, data and settings")
        command.add_argument("--engine", choices=ENGINES, help="in place of the config's engine")
    earlier = train.add_mutually_exclusive_group()
    earlier.add_argument("--overwrite", action="store_true", help="replace the output folder's model and checkpoints")
    earlier.add_argument("--resume", action="store_true", help="go on from the last complete checkpoint, if any")
    train.add_argument("--skip-check", action="store_true", help="train despite the check's errors, where possible")
    train.set_defaults(run=run_train)
    check.add_argument("--json", action="store_true", help="print one JSON object")
    check.add_argument("--row", action="append", default=[], metavar="FILE:LINE", help="also show this row's samples")
    check.add_argument("--deepspeed-version", metavar="X.Y.Z", help="the one that will train, if not the one here")
    check.set_defaults(run=run_check)

    measure = add_command("bench", "measure time, memory and error beside the peers that are installed")
    bench.add_arguments(measure)
    measure.set_defaults(run=bench.run)

    add_command("env", "print versions, devices and kernel routes, for a bug report").set_defaults(run=run_env)
    return parser


def require_extra(command: str) -> None:
    extra = EXTRAS.get(command, "")
    missing = [name for name in EXTRA_MODULES.get(extra, ()) if importlib.util.find_spec(name) is None]
    if missing:
        raise InputError(
            f"this command needs the '{extra}' extra (missing: {', '.join(missing)}). "
            f"In your clone of logitless, run: pip install '.[{extra}]'"
        )


def config_of(args: argparse.Namespace) -> "Config":
    """Read before the heavy imports, so that a mistake is reported without the seconds that they take."""
    from logitless.finetune.config import read_config

    config = read_config(args.config)
    return dataclasses.replace(config, engine=args.engine or config.engine)


def run_train(args: argparse.Namespace) -> int:
    config = config_of(args)
    if args.resume:
        config = dataclasses.replace(config, training=config.training | {"resume_from_checkpoint": True})

    from logitless.finetune.train import train

    train(config, overwrite=args.overwrite, skip_check=args.skip_check)
    return 0


def run_check(args: argparse.Namespace) -> int:
    config = config_of(args)
    with contextlib.redirect_stdout(sys.stderr):  # Whatever a library prints must not get into the JSON.
        from logitless.finetune.checks.run import check_config
        from logitless.finetune.run.arguments import check_arguments
        from logitless.finetune.run.progress import Display

        display = Display(is_main_process=True)
        check_arguments(config)
        with display.console.status("Checking"):
            report = check_config(config, deepspeed_version=args.deepspeed_version, rows=args.row).report
    if args.json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        # A console chooses its colours as it is made, and the one above chose for stderr.
        Display(is_main_process=True).say(*report.texts())
    return 0 if report.ok else 1


def run_env(args: argparse.Namespace) -> int:
    print(env.describe())
    return 0
