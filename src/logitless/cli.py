"""The `logitless` command. A subcommand imports its libraries when it runs, so `--help` and `env` need only torch."""

import argparse
import importlib.util
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from logitless import env
from logitless.bench import command as bench
from logitless.finetune.errors import InputError, printable

EXTRA_MODULES = {
    "train": ("transformers", "accelerate", "datasets", "jinja2", "peft", "yaml", "rich"),
    "bench": ("rich",),
}


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot spell must not end a run.
    try:
        require_extra(args.command)
        return args.run(args)
    except InputError as error:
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
    train.add_argument("config", type=Path, metavar="CONFIG.yaml", help="names the model, the data and the settings")
    train.add_argument("--overwrite", action="store_true", help="delete the model and checkpoints in the output folder")
    train.set_defaults(run=run_train)

    measure = add_command("bench", "measure time, memory and error beside the peers that are installed")
    bench.add_arguments(measure)
    measure.set_defaults(run=bench.run)

    add_command("env", "print versions, devices and kernel routes, for a bug report").set_defaults(run=run_env)
    return parser


def require_extra(command: str) -> None:
    missing = [name for name in EXTRA_MODULES.get(command, ()) if importlib.util.find_spec(name) is None]
    if missing:
        raise InputError(
            f"this command needs the '{command}' extra (missing: {', '.join(missing)}). "
            f"In your clone of logitless, run: pip install '.[{command}]'"
        )


def run_train(args: argparse.Namespace) -> int:
    from logitless.finetune.config import read_config

    # Read first, so that a mistake is reported without the seconds that importing transformers takes.
    config = read_config(args.config)

    from logitless.finetune.train import train

    train(config, overwrite=args.overwrite)
    return 0


def run_env(args: argparse.Namespace) -> int:
    print(env.describe())
    return 0
