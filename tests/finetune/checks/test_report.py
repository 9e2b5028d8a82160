"""The samples that `check` shows."""

import json

import pytest

from logitless.cli import main
from logitless.finetune.checks.report import is_named
from tests.finetune.tiny import CHAT_TEMPLATE, write_rows

USER, ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
CALL = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}
WITH_CALLS = CHAT_TEMPLATE.replace("{{ m.content }}", "{{ mood }}{{ m.content }}{{ m.get('tool_calls', '') }}")


def test_check_shows_each_kind_and_the_rows_that_are_named(configure, tmp_path, capsys):
    rows = [{"messages": [USER, ANSWER]}] * 4 + [{"text": "x = 1"}, {"messages": [USER, CALL]}, {"text": "y = 2"}]
    (tmp_path / "calls.jinja").write_text(WITH_CALLS)
    settings = {"chat_template": "calls.jinja", "chat_template_kwargs": {"mood": "!"}, "max_length": 128}
    config = configure(data=write_rows(tmp_path / "rows.jsonl", rows), eval_fraction=0, **settings)
    assert main(["check", str(config), "--json", "--row", "rows.jsonl:7"]) == 0
    samples = json.loads(capsys.readouterr().out)["samples"]
    shown = [(sample["source"].split()[-1], sample["kind"]) for sample in samples]
    assert shown == [("1", "chat"), ("5", "text"), ("6", "chat: tool calls"), ("7", "for training")]
    assert [part["text"] for part in samples[0]["parts"] if part["target"]] == ["!b</turn>"]
    assert main(["check", str(config), "--row", "rows.jsonl:8"]) == 1
    assert "no sample comes from --row 'rows.jsonl:8'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("written", "message"),
    [("missing.jinja", "missing.jinja"), ("bad.jinja", "bad.jinja, line 2: not a valid"), ("{{ a }}", "names a file")],
)
def test_a_template_that_cannot_be_used_is_named(configure, tmp_path, capsys, written, message):
    (tmp_path / "bad.jinja").write_text("a\n{% for %}")
    assert main(["check", str(configure(chat_template=written))]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "is_meant"),
    [
        ("a.jsonl:12", True),
        ("d/a.jsonl:12", True),
        ("12", True),
        ("a.jsonl", True),
        ("a.jsonl:1", False),
        (".jsonl", False),
    ],
)
def test_a_row_is_named_by_the_end_of_its_path(row, is_meant):
    assert is_named("/data/d/a.jsonl, line 12", row) == is_named("/data/d/a.jsonl, row 12", row) == is_meant
