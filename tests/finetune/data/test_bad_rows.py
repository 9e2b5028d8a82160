import json

import pytest

from tests.finetune.after.commands import command, refusal
from tests.finetune.tiny import run_train, succeed, write_rows

GOOD = [json.dumps({"text": f"import j{n}"}) for n in range(92)]
BAD = ['{"text": "cut', '{"txet": "a"}', "[1]", '{"messages": [{"role": "usr", "content": "a"}]}'] * 2


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join([*GOOD[:2], *BAD, *GOOD[2:]]))
    return tmp_path / "rows.jsonl"


def test_bad_rows_up_to_the_share_are_counted_and_the_first_named(build, rows):
    built = build(rows, skip_bad_rows=0.08)
    (finding,) = built.findings
    assert built.texts == [f"import j{n}<end>" for n in range(92)]
    assert (finding.severity, finding.count, finding.place.line) == ("warning", 8, 3)
    assert "8 of this source's 100 rows (8%)" in finding.message and "not valid JSON" in finding.message
    assert finding.other_places == [f"{rows}, line {line}" for line in range(4, 9)]
    assert build(rows, skip_bad_rows=0.07).codes == ["bad-rows", *["broken-row"] * 8]
    assert build(rows).codes == ["broken-row"] * 8


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.json", f"[{','.join([*GOOD[:50], '{text: 1}', *GOOD[50:]])}]"),
        ("rows.json", f"[{','.join(GOOD)}"),
        ("rows.jsonl", "\n".join([*GOOD[:50], "".join(GOOD[50:])])),
        ("rows.csv", "text\n" + "a\n" * 50 + '"open\n' + "b\n" * 50),
    ],
    ids=["a fault in an array", "an array cut short", "rows on one line", "an open quote"],
)
def test_a_fault_that_hides_other_rows_is_never_skipped(build, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert build(tmp_path / name, skip_bad_rows=0.5).codes == ["broken-row"]


def test_the_share_is_each_sources_own(configure, rows, tmp_path, model_folder, capsys, no_plot):
    small = write_rows(tmp_path / "small.jsonl", [{"text": "a b"}, {"txt": "c"}])
    status, printed = run_train(configure(data=[rows, small], skip_bad_rows=0.1), capsys, "--skip-check")
    assert status == 1 and "1 of this source's 2 rows (50%) are bad, and skip_bad_rows allows 10%" in printed
    assert "[skipped-rows]" in succeed(configure({"max_steps": 1}, data=rows, skip_bad_rows=0.1), capsys)
    assert "below 1, not 5" in refusal(capsys, "check", configure(skip_bad_rows=5))
    assert "92 samples" in command(capsys, "eval", model_folder, rows, "--set", "skip_bad_rows=0.1").out
