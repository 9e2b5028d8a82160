import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from logitless.cli import main
from logitless.ops.head.routes import choose_route

ROOT = Path(__file__).parents[1]
OPTIONAL = "transformers accelerate datasets peft yaml rich matplotlib triton numpy pyarrow"


def run_with_only_torch(*arguments):
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({OPTIONAL!r}.split())); runpy.run_module('logitless')"
    )
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(("argument", "expected"), [("--help", "fine-tune"), ("env", "bfloat16")])
def test_help_and_env_need_only_torch(argument, expected):
    done = run_with_only_torch(argument)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout


@pytest.mark.parametrize(("arguments", "module"), [(["train", "c.yaml"], "peft"), (["bench", "head"], "rich")])
def test_a_missing_extra_is_named(arguments, module, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(arguments) == 1
    assert f"pip install '.[{arguments[0]}]'" in capsys.readouterr().err


def test_the_train_extra_lists_what_fine_tuning_imports():
    extra = re.search(r"(?ms)^train = \[.*?^\]", (ROOT / "pyproject.toml").read_text())[0]
    listed = {name.replace("-", "_").removeprefix("py") for name in re.findall(r'(?m)^ +"([\w-]+)', extra)}
    source = "".join(path.read_text() for path in (ROOT / "src" / "logitless" / "finetune").rglob("*.py"))
    imported = set(re.findall(r"(?m)^ *(?:from|import) (\w+)(?:[\w.]* import |[\w.]*(?: as \w+)?$)", source))
    needed = {name.removeprefix("py") for name in imported - sys.stdlib_module_names}
    # The package and its `hf` extra bring the first two, and a run that needs the third says so.
    assert needed - listed == {"torch", "transformers", "deepspeed", "trl"}


def test_env_gives_versions_and_routes_with_their_reasons(capsys):
    assert main(["env"]) == 0
    printed = capsys.readouterr().out
    choice = choose_route(torch.device("cpu"), torch.float32, 4096)
    assert torch.__version__.split("+")[0] in printed
    assert f"float32 {choice.name} {choice.reason}" in " ".join(printed.split())


def test_a_missing_config_is_one_line(tmp_path, capsys):
    assert main(["train", str(tmp_path / "absent\x1b.yaml")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("logitless train: error: cannot read") and r"absent\x1b.yaml" in line


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["trian"],
        ["train"],
        ["train", "c.yaml", "--over"],
        ["generate", "run", "a", "b"],
        ["generate", "run", "--text", "--sed"],
    ],
)
def test_a_bad_command_line_prints_the_usage(arguments, capsys):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == 2 and "usage: logitless" in capsys.readouterr().err
