"""The `logitless` command. A subcommand imports its libraries when it runs, so `--help` and `env` need only torch."""

import argparse
import contextlib
import dataclasses
import importlib.util
import io
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, get_args

from logitless import env
from logitless.bench import command as bench
from logitless.finetune.errors import InputError, as_input_errors, printable
from logitless.finetune.settings import Dtype, Engine

if TYPE_CHECKING:
    from logitless.finetune.config import Config

EXTRA_MODULES = {
    "train": ("transformers", "accelerate", "datasets", "jinja2", "pathspec", "peft", "yaml", "rich"),
    "bench": ("rich",),
}
EXTRAS = dict.fromkeys(("train", "check", "merge", "generate", "eval"), "train") | {"bench": "bench"}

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

    def add(name: str, run: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run)
        return command

    add_train_arguments(add("train", run_train, "fine-tune a causal language model; also runs under torchrun"))
    add_check_arguments(add("check", run_check, "find what would ruin a run, with no GPU; exits with 1 on an error"))
    merge = add("merge", run_merge, "write a run's adapter and its base as one stock checkpoint, with no GPU")
    add_loading_arguments(merge)
    merge.add_argument("out", type=Path, metavar="OUT", help="a folder that holds no model")
    add_generate_arguments(add("generate", run_generate, "answer a prompt or fill in a middle; with no prompt, chat"))
    add_eval_arguments(add("eval", run_eval, "measure a model's loss and token accuracy on data"))
    bench.add_arguments(add("bench", bench.run, "measure time, memory and error beside the peers that are installed"))
    add("env", run_env, "print versions, devices and kernel routes, for a bug report")
    return parser


def add_config_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("config", type=Path, metavar="CONFIG.yaml", help="names the model, data and settings")
    command.add_argument("--engine", choices=get_args(Engine), help="in place of the config's engine")


def add_set_argument(command: argparse.ArgumentParser, example: str) -> None:
    summary = f"in place of a key of the config, such as {example}; may be repeated"
    command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=summary)


def add_train_arguments(command: argparse.ArgumentParser) -> None:
    add_config_arguments(command)
    earlier = command.add_mutually_exclusive_group()
    earlier.add_argument("--overwrite", action="store_true", help="replace the output folder's model and checkpoints")
    earlier.add_argument("--resume", action="store_true", help="go on from the last complete checkpoint, if any")
    command.add_argument("--skip-check", action="store_true", help="train despite the check's errors, where possible")
    add_set_argument(command, "training.max_steps=10")


def add_check_arguments(command: argparse.ArgumentParser) -> None:
    add_config_arguments(command)
    command.add_argument("--json", action="store_true", help="print one JSON object")
    command.add_argument("--row", action="append", default=[], metavar="FILE:LINE", help="also show this row's samples")
    command.add_argument("--deepspeed-version", metavar="X.Y.Z", help="the one that will train, if not the one here")
    command.add_argument("--card", metavar="SIZE", help="the memory of a GPU to fit, like 24GiB, if not the one here")
    add_set_argument(command, "max_length=2048")


def add_loading_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="RUN", help="a run's output_dir, a checkpoint, another model or a hub name")
    command.add_argument("--base", metavar="MODEL", help="in place of the base that an adapter names")
    command.add_argument("--dtype", choices=get_args(Dtype), default="auto", help="of the weights")
    command.add_argument("--unquantized", action="store_true", help="use a QLoRA run's base as it is stored")
    command.add_argument("--trust-remote-code", action="store_true", help="let code in the model's repository run")


def add_generate_arguments(command: argparse.ArgumentParser) -> None:
    add_loading_arguments(command)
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
    add_set_argument(command, "chat_template=chat.jinja")


def add_eval_arguments(command: argparse.ArgumentParser) -> None:
    add_loading_arguments(command)
    command.add_argument("data", metavar="DATA", help="a file, a folder or a hub name, as in a config")
    command.add_argument("--batch-tokens", type=int, default=8192, metavar="N", help="in a batch (default: 8192)")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    add_set_argument(command, "loss_on=last")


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


def running_a_model(other_advice: str = "") -> contextlib.AbstractContextManager[None]:
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # In a log file, every redraw would stay.
    return as_input_errors(f"Try --dtype bfloat16{other_advice}.")


def run_merge(args: argparse.Namespace) -> int:
    from logitless.finetune.after.merge import merge
    from logitless.finetune.after.saved import Loading

    with running_a_model():
        merge(options_of(args, Loading), args.out)
    return 0


def run_generate(args: argparse.Namespace) -> int:
    from logitless.finetune.after.generate import Request, generate
    from logitless.finetune.after.saved import Loading

    with running_a_model():
        generate(options_of(args, Loading), options_of(args, Request), args.set)
    return 0


def run_eval(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr), running_a_model(", or fewer --batch-tokens"):
        from logitless.finetune.after.evaluate import evaluate
        from logitless.finetune.after.saved import Loading

        result = evaluate(options_of(args, Loading), args.data, args.batch_tokens, args.set)
    print(result.as_json() if args.json else printable("\n".join(result.lines())))
    return 0


def run_env(args: argparse.Namespace) -> int:
    print(env.describe())
    return 0
