import json

import pytest

from logitless.cli import main
from logitless.finetune.errors import InputError
from logitless.finetune.overrides import overridden, read_overridden
from tests.finetune.tiny import curve, succeed


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("1e-5", 1e-5), ("010", 10), ("false", False), ("null", None), ("[a, b]", ["a", "b"]), ("{r: 2}", {"r": 2})),
        *((text, text) for text in ("*.py", "run #1", "a: b", "2026-01-02", "a=b", "@x")),
        ("'7'", "7"),
    ],
)
def test_a_value_is_what_was_meant(text, value):
    assert overridden({}, [f"training.key={text}"]) == {"training": {"key": value}}


def test_keys_in_any_case_are_replaced_and_their_neighbours_stay():
    written = {"Training": {"Max_Steps": 1, "seed": 2}, "guard": True, "lora": {"r": 4}}
    changes = ["training.max_steps=5", "guard.x=1", "lora=null", "training.max_steps = 6"]
    assert overridden(written, changes) == {"training": {"seed": 2, "max_steps": 6}, "guard": {"x": 1}}


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("max_length", "expected KEY=VALUE"),
        ("max_length=", "expected KEY=VALUE"),
        ("training..seed=1", "expected KEY=VALUE"),
        ("learning_rate=1", "the key is training.learning_rate"),
        ("max_lenght=9", "Did you mean 'max_length'.*after --set"),
        ("max_length=1", "at least 2"),
        ("max_length.x=1", "has no keys"),
        ("lora={r: ", "not valid YAML"),
        ("data=absent.jsonl", "does not exist"),
    ],
)
def test_a_mistake_is_named(configure, assignment, expected):
    with pytest.raises(InputError, match=expected):
        read_overridden(configure(), [assignment])


def test_train_and_check_take_it(configure, capsys, tmp_path, no_plot):
    config = configure(eval_fraction=0)
    succeed(config, capsys, "--set", "training.max_steps=1", "--set", "lora.r=3")
    assert len(curve(tmp_path / "out")) == 1
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["r"] == 3
    assert main(["check", str(config), "--set", "training.max_step=1"]) == 1
    assert "Did you mean 'max_steps'" in capsys.readouterr().err
