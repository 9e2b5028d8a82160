"""The `logitless` command. A subcommand imports its libraries when it runs, so `--help` and `env` need only torch."""

import argparse
import contextlib
import dataclasses
import importlib.util
import io
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from logitless import env
from logitless.bench import command as bench
from logitless.finetune.errors import InputError, printable

if TYPE_CHECKING:
    from logitless.finetune.config import Config

EXTRA_MODULES = {
    "train": ("transformers", "accelerate", "datasets", "jinja2", "pathspec", "peft", "yaml", "rich"),
    "bench": ("rich",),
}
EXTRAS = dict.fromkeys(("train", "check", "merge", "generate", "eval"), "train") | {"bench": "bench"}
# The config's own list cannot be imported without the train extra.
ENGINES = ("auto", "fsdp", "zero2", "zero3", "ulysses")
DTYPES = ("auto", "float32", "bfloat16", "float16")

Options = TypeVar("Options")


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot spell must not end a run.
    try:
        require_extra(args.command)
        return args.run(args)
    except InputError as error:
        if args.command in ("check", "eval") and args.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        print(f"logitless {args.command}: error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"logitless {args.command}: interrupted", file=sys.stderr)
        return 130


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    # Before Python 3.13, argparse loses an optional positional argument that comes after a flag.
    if args.command == "generate" and args.prompt is None and rest:
        late = argparse.ArgumentParser(add_help=False)
        late.add_argument("prompt", nargs="?")
        args, rest = late.parse_known_args(rest, args)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return args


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
    check.add_argument("--card", metavar="SIZE", help="the memory of a GPU to fit, such as 24GiB, if not the one here")
    check.set_defaults(run=run_check)

    merge = add_command("merge", "write a run's adapter and its base as one stock checkpoint, with no GPU")
    generate = add_command("generate", "answer a prompt or fill in a middle; with no prompt, chat")
    evaluate = add_command("eval", "measure a model's loss and token accuracy on data")
    for command in (merge, generate, evaluate):
        add_loading_arguments(command)
    merge.add_argument("out", type=Path, metavar="OUT", help="a folder that holds no model")
    merge.set_defaults(run=run_merge)
    add_generate_arguments(generate)
    generate.set_defaults(run=run_generate)
    evaluate.add_argument("data", metavar="DATA", help="a file, a folder or a hub name, as in a config")
    evaluate.add_argument("--batch-tokens", type=int, default=8192, metavar="N", help="in a batch (default: 8192)")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.set_defaults(run=run_eval)
    examples = {train: "training.max_steps=10", check: "max_length=2048", evaluate: "loss_on=last"}
    for command, example in (examples | {generate: "chat_template=chat.jinja"}).items():
        summary = f"in place of a key of the config, such as {example}; may be repeated"
        command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=summary)

    measure = add_command("bench", "measure time, memory and error beside the peers that are installed")
    bench.add_arguments(measure)
    measure.set_defaults(run=bench.run)

    add_command("env", "print versions, devices and kernel routes, for a bug report").set_defaults(run=run_env)
    return parser


def add_loading_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="RUN", help="a run's output_dir, a checkpoint, another model or a hub name")
    command.add_argument("--base", metavar="MODEL", help="in place of the base that an adapter names")
    command.add_argument("--dtype", choices=DTYPES, default="auto", help="of the weights")
    command.add_argument("--unquantized", action="store_true", help="use a QLoRA run's base as it is stored")
    command.add_argument("--trust-remote-code", action="store_true", help="let code in the model's repository run")


def add_generate_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("prompt", nargs="?", metavar="PROMPT", help="- reads it from stdin")
    command.add_argument("--suffix", metavar="TEXT", help="fill in the middle between PROMPT and this")
    command.add_argument("--path", metavar="REPOSITORY/FILE", help="where that middle is, if training named files")
    forms = command.add_mutually_exclusive_group()
    forms.add_argument("--chat", dest="form", action="store_const", const="chat", help="use the chat template")
    forms.add_argument("--text", dest="form", action="store_const", const="text", help="continue PROMPT as it is")
    command.add_argument("--system", metavar="TEXT", help="a chat's system message")
    command.add_argument("--tools", type=Path, metavar="FILE.json", help="a list of the tools that a chat may call")
    command.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="in an answer (default: 256)")
    command.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's settings)")
    command.add_argument("--seed", type=int, metavar="N", help="for sampling")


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
    from logitless.finetune.overrides import read_overridden

    return read_overridden(args.config, args.set, args.engine)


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
        from logitless.hf.backbone.memory.budget import parse_size

        try:
            card = None if args.card is None else parse_size(args.card, "--card")
        except ValueError as error:
            raise InputError(f"{error}.") from error
        display = Display(is_main_process=True)
        check_arguments(config)
        with display.console.status("Checking"):
            report = check_config(config, deepspeed_version=args.deepspeed_version, rows=args.row, card=card).report
    if args.json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        # A console chooses its colours as it is made, and the one above chose for stderr.
        Display(is_main_process=True).say(*report.texts())
    return 0 if report.ok else 1


def options_of(args: argparse.Namespace, kind: type[Options]) -> Options:
    """Fill a dataclass from the arguments of the same names."""
    return kind(**{name: getattr(args, name) for name in kind.__annotations__})


@contextlib.contextmanager
def running_a_model(advice: str) -> Iterator[None]:
    import torch
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # In a log file, every redraw would stay.
    try:
        yield
    except BrokenPipeError:
        raise InputError("the program that read the output has ended.") from None
    except OSError as error:
        raise InputError(f"a file could not be read or written: {error}") from error
    except torch.OutOfMemoryError as error:
        raise InputError(f"the device ran out of memory. Try {advice}. {error}") from error


def run_merge(args: argparse.Namespace) -> int:
    from logitless.finetune.after.merge import merge
    from logitless.finetune.after.saved import Loading

    with running_a_model("--dtype bfloat16"):
        merge(options_of(args, Loading), args.out)
    return 0


def run_generate(args: argparse.Namespace) -> int:
    from logitless.finetune.after.generate import Request, generate
    from logitless.finetune.after.saved import Loading

    with running_a_model("--dtype bfloat16"):
        generate(options_of(args, Loading), options_of(args, Request), args.set)
    return 0


def run_eval(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr), running_a_model("--dtype bfloat16, or fewer --batch-tokens"):
        from logitless.finetune.after.evaluate import evaluate
        from logitless.finetune.after.saved import Loading

        result = evaluate(options_of(args, Loading), args.data, args.batch_tokens, args.set)
    print(result.as_json() if args.json else printable("\n".join(result.lines())))
    return 0


def run_env(args: argparse.Namespace) -> int:
    print(env.describe())
    return 0
