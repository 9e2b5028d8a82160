import argparse
import json
from pathlib import Path

import pytest

from logitless.bench import command, results
from logitless.bench.head import contenders
from logitless.bench.head.cases import CASES
from logitless.bench.head.plot import draw
from logitless.bench.results import Report, Result, Row
from logitless.bench.table import markdown

TINY = ["head", "--device", "cpu", "--shapes", "16x16x64", "--rounds", "1"]


def bench(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(list(map(str, arguments))))


@pytest.fixture
def report():
    rows = [
        Row("floor", ms=10, floor_ratio=1),
        Row("logitless", "some route", 11, 1.1, 300, 100, {"loss": 1e-6, "dX": 2e-3}),
        Row("liger-best", "small", 20, 2.0, 250, 50, {"dX": 1e-2}),
        Row("liger-best", "large", 15, 1.5, 900, 700, {"dX": 1e-2}),
        Row("liger-best", "huge", problem="out of memory"),
        Row("cce", problem="needs a GPU"),
    ]
    return Report("Some card", {"torch": "2.9"}, [Result("train", "Training", shape, "bf16", rows) for shape in "AB"])


def test_every_case_runs_logitless_and_can_be_redrawn(tmp_path, capsys):
    saved, plot = tmp_path / "run.json", tmp_path / "run.png"
    cases = [name for name in CASES if name != "tight"]  # Its cap comes from running Liger, which needs a GPU.
    assert bench(*TINY, "--cases", ",".join(cases), "--json", saved, "--plot", plot) == 0
    assert "liger not timed at 16x16x64: needs a GPU" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")
    run = results.load(saved)
    assert list(run.by_case()) == cases
    for result in run.results:
        (ours,) = [row for row in result.rows if row.contender == "logitless"]
        assert ours.floor_ratio > 0
        assert ours.setting == "torch route"
        assert max(ours.errors.values()) < (5e-3 if result.case == "fp16" else 1e-4)
    assert bench("show", saved, "--plot", tmp_path / "again.svg") == 0
    assert capsys.readouterr().out == markdown(run) + "\n"
    assert "<svg" in (tmp_path / "again.svg").read_text()


def test_an_interrupted_run_keeps_its_finished_cases(tmp_path, monkeypatch):
    def interrupted_when_frozen(hidden, weight, target):
        if not weight.requires_grad:
            raise KeyboardInterrupt
        return contenders.stock_loss(hidden, weight, target)

    monkeypatch.setitem(contenders.CROSS_ENTROPY, "eager", lambda inputs: {"": interrupted_when_frozen})
    with pytest.raises(KeyboardInterrupt):
        bench(*TINY, "--contenders", "eager", "--json", tmp_path / "run.json")
    assert [result["case"] for result in json.loads((tmp_path / "run.json").read_text())["results"]] == ["train"]


@pytest.mark.parametrize(("name", "status"), [("logitless", 1), ("eager", 0)])
def test_only_our_own_failure_fails_the_command(monkeypatch, capsys, name, status):
    monkeypatch.setitem(contenders.CROSS_ENTROPY, name, lambda inputs: {"": lambda x, w, y: x.sum() * 0})
    assert bench(*TINY, "--cases", "eval", "--contenders", name) == status
    assert "wrong result" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--shapes", "E"),
        ("--shapes", "0x8x8"),
        ("--shapes", "8x8"),
        ("--cases", "trian"),
        ("--contenders", "tiger"),
        ("--rounds", "-3"),
        ("--json", "no/such/folder.json"),
        ("--plot", "plot.doc"),
    ],
)
def test_a_bad_flag_is_named_before_anything_runs(capsys, flag, value):
    assert bench(*TINY, flag, value) == 2
    out, err = capsys.readouterr()
    assert value in err
    assert out == ""


@pytest.mark.parametrize("text", [None, "not json", "[]", '{"results": [{}]}'])
def test_show_names_a_file_that_is_not_a_run(tmp_path, capsys, text):
    if text is not None:
        (tmp_path / "run.json").write_text(text)
    assert bench("show", tmp_path / "run.json") == 2
    assert "run.json" in capsys.readouterr().err


def test_help_lists_every_case_and_contender(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    with pytest.raises(SystemExit):
        bench("head", "--help")
    text = capsys.readouterr().out
    assert ", ".join(CASES) in text
    assert ", ".join(contenders.CROSS_ENTROPY) in text


def test_markdown_keeps_the_fastest_setting_and_gives_reasons(report):
    lines = markdown(report).splitlines()
    assert lines[0] == "Some card, torch 2.9."
    assert "|  | logitless (some route) | 11.00 | 1.100 | 300 | 100 | 2.0e-03 |" in lines
    assert [line.split(" | ")[1] for line in lines if "liger" in line] == ["liger-best (large)"] * 2
    assert lines[-1] == "- cce not timed at A, B: needs a GPU"


def test_plot_has_a_panel_a_shape_with_memory_across_and_time_up(report):
    first, second = draw(report).axes
    assert first.get_title().startswith("Llama-3-8B")
    assert second.get_title().startswith("Qwen2.5-7B")
    points = {line.get_label(): line.get_xydata().tolist() for line in first.lines}
    assert points["logitless"] == [[300, 1.1]]
    assert points["Liger, larger chunks"] == [[900, 1.5]]
    assert [[250, 2.0], [900, 1.5]] in points.values()


@pytest.mark.parametrize("name", ["head", "step", "longest", "layers", "long-rows", "long-rows-23gib"])
def test_the_manual_s_saved_runs_still_open(name, capsys):
    assert bench("show", Path(__file__).parents[2] / f"docs/results/{name}.json") == 0
    assert "| logitless" in capsys.readouterr().out


def test_show_takes_the_chosen_jobs_in_their_order(capsys):
    saved = Path(__file__).parents[2] / "docs/results/step.json"
    assert bench("show", saved, "--jobs", "moe-full", "qwen7b-lora-padded") == 0
    titles = {result.shape: result.title for result in results.load(saved).results}
    shown = [line.split(" | ")[0][2:] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert list(filter(None, shown[2:])) == [titles["moe-full"], titles["qwen7b-lora-padded"]]
    assert bench("show", saved, "--jobs", "tiny") == 2
    assert "none of the jobs tiny" in capsys.readouterr().err
