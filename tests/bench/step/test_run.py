import shutil
from pathlib import Path

import pytest
import torch

import logitless
from logitless import cli
from logitless.bench import command, results
from logitless.bench.failures import Unavailable, failure_noted
from logitless.bench.results import Row
from logitless.bench.step import run
from logitless.bench.step.process import ProcessFailed

MARKED_PATCH = """
def patch(model, **options):
    report = __getattr__("patch")(model, **options)
    report.notes.append("from the other tree")
    return report
"""


def test_a_run_on_cpu_beside_another_tree(tmp_path, capsys):
    saved, plot = tmp_path / "step.json", tmp_path / "step.png"
    other = shutil.copytree(Path(logitless.__file__).parent, tmp_path / "logitless")
    shutil.rmtree(other / "bench")
    with (other / "__init__.py").open("a") as source:
        source.write(MARKED_PATCH)
    options = ["--device", "cpu", "--steps", "2", "--contenders", f"logitless,logitless:tree={tmp_path},liger"]
    assert cli.main(["bench", "step", *options, "--json", str(saved), "--plot", str(plot)]) == 0
    (result,) = results.load(saved).results
    ours, theirs, liger = result.rows
    assert ours.setting == "torch route" and len(ours.samples_ms) == 2 and ours.errors["loss"] < 1e-3
    assert "other tree" in theirs.report and "other tree" not in ours.report
    assert theirs.peak_mib > 0 and liger.problem == "needs a GPU" and plot.stat().st_size
    printed = capsys.readouterr().out
    assert cli.main(["bench", "show", str(saved)]) == 0
    assert capsys.readouterr().out == printed and "liger not timed on tiny: needs a GPU" in printed
    assert f"Speed / {theirs.contender}" in printed


@pytest.fixture
def play(monkeypatch, tmp_path):
    """Runs the command on processes that give the listed outcomes. Returns the saved rows and the processes' count."""

    def play(outcomes, *arguments, held=0, starts=True):
        outcomes, processes, saved = iter(outcomes), [], tmp_path / "step.json"

        class Process:
            def __init__(self, package):
                processes.append(self)

            def submit(self, function, *arguments):
                return function, arguments

            def result(self, call, timeout):
                if not starts:
                    raise ProcessFailed("status 1")
                if call[0] != "training.measure":
                    return held
                if isinstance(outcome := next(outcomes), BaseException):
                    raise outcome
                return Row(call[1][1].name, ms=1.0, **outcome)

            def close(self):
                pass

        monkeypatch.setattr(run, "Process", Process)
        cli.main(["bench", "step", "--device", "cpu", "--json", str(saved), *arguments])
        return {result.shape: result.rows for result in results.load(saved).results}, len(processes)

    return play


@pytest.mark.parametrize(
    ("second", "processes"),
    [({}, 1), ({"problem": "no GPU", "unavailable": True}, 1), ({"problem": "full"}, 2), (ProcessFailed("died"), 2)],
)
def test_a_process_serves_a_contender_s_jobs_until_one_fails(play, second, processes):
    rows, count = play([{}, second, {}], "--jobs", "0.5b,1b,7b", "--contenders", "stock")
    assert count == processes and [bool(row.problem) for (row,) in rows.values()] == [False, bool(second), False]


def test_a_process_that_still_holds_memory_is_replaced(play):
    assert play([{}, {}], "--jobs", "moe-[fl]*", "--contenders", "stock", held=2**30)[1] == 2


def test_a_process_that_cannot_start_is_tried_once(play):
    rows, count = play([], "--jobs", "moe-[fl]*", "--contenders", "stock", starts=False)
    assert count == 1 and [row.problem for (row,) in rows.values()] == ["could not start: status 1"] * 2


def test_a_run_that_is_cut_short_keeps_every_finished_row(play):
    rows, _ = play([{}, KeyboardInterrupt()], "--contenders", "stock", "liger")
    assert [row.contender for row in rows["tiny"]] == ["stock"]


def test_a_contender_runs_only_its_own_jobs(play):
    rows, _ = play([{}] * 3, "--jobs", "*", "--contenders", "stock:jobs=moe-[fl]*", "liger:jobs=moe-lora")
    found = {job: [row.contender for row in each] for job, each in rows.items()}
    assert found == {"moe-full": ["stock"], "moe-lora": ["stock", "liger"]}


def status_of(rows):
    return command._status(results.Report("cpu", {}, [results.Result(run.CASE, "", "tiny", "bf16", rows)]))


@pytest.mark.parametrize(
    ("contender", "error", "status"),
    [
        ("logitless", None, 0),
        ("logitless", torch.OutOfMemoryError(), 1),
        ("logitless-fp8", None, 0),
        ("logitless-fp8", Unavailable("the route is general"), 0),
        ("logitless-fp8", RuntimeError("an illegal memory access"), 1),
        ("logitless:graphs=True", torch.OutOfMemoryError(), 1),
        ("logitless:tree=old", torch.OutOfMemoryError(), 0),
        ("liger", RuntimeError("an illegal memory access"), 0),
    ],
)
def test_only_a_fault_of_ours_fails_the_command(contender, error, status):
    row = Row(contender)
    with failure_noted(row):
        if error:
            raise error
    assert status_of([Row("stock"), row]) == status


@pytest.mark.parametrize(("contender", "status"), [("logitless-fp8", 1), ("liger", 0)])
@pytest.mark.parametrize("unavailable", [False, True])
def test_only_our_wrong_loss_fails_the_command_even_where_fp8_stepped_aside(unavailable, contender, status):
    rows = [Row("stock", loss=10.0, gradient_norm=1.0), Row(contender, loss=11.0, gradient_norm=1.0)]
    rows[1].unavailable = unavailable
    run.compare_first_steps(rows)
    assert status_of(rows) == status


@pytest.mark.parametrize("reference", ["stock", "logitless:tree=old"])
def test_a_contender_with_another_loss_or_gradient_is_not_timed(reference):
    firsts = {"logitless": (10.001, 2.01), reference: (10.0, 2.0), "compile-fp8": (11.0, 2.0), "logitless-fp8": (10, 1)}
    rows = [Row(name, loss=loss, gradient_norm=norm) for name, (loss, norm) in firsts.items()]
    run.compare_first_steps(rows)
    assert [row.problem for row in rows] == [
        None,
        None,
        f"wrong result: its first loss is 11.0, and {reference}'s 10.0",
        f"wrong result: its first gradient norm is 1, and {reference}'s 2.0",
    ]


@pytest.mark.parametrize(
    ("flag", "value"), [("--jobs", "70b"), ("--contenders", "unsloth"), ("--steps", "0"), ("--timeout", "0")]
)
def test_a_bad_argument_is_named(capsys, flag, value):
    assert cli.main(["bench", "step", flag, value]) == 2
    assert value in capsys.readouterr().err


def test_a_contender_with_none_of_the_jobs_is_named(capsys):
    assert cli.main(["bench", "step", "--jobs", "tiny", "--contenders", "stock", "liger:jobs=1b"]) == 2
    assert "'liger' has none of the run's jobs" in capsys.readouterr().err
