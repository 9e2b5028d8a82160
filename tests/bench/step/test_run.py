from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from logitless import cli
from logitless.bench import command, results
from logitless.bench.failures import failure_noted
from logitless.bench.results import Row
from logitless.bench.step import longest, training
from logitless.bench.step import run as step
from logitless.bench.step.jobs import JOBS


def test_a_run_on_cpu(tmp_path, capsys):
    saved, plot = tmp_path / "step.json", tmp_path / "step.png"
    options = ["--device", "cpu", "--steps", "2", "--contenders", "logitless,stock,liger"]
    assert cli.main(["bench", "step", *options, "--json", str(saved), "--plot", str(plot)]) == 0
    (result,) = results.load(saved).results
    ours, stock, liger = result.rows
    assert ours.setting == "torch route" and len(ours.samples_ms) == 2 and ours.errors["loss"] < 1e-3
    assert stock.peak_mib > 0 and liger.problem == "needs a GPU" and plot.stat().st_size
    printed = capsys.readouterr().out
    assert cli.main(["bench", "show", str(saved)]) == 0
    assert capsys.readouterr().out == printed and "liger not timed on tiny: needs a GPU" in printed


def test_a_process_serves_a_contender_s_jobs_until_one_fails(monkeypatch):
    pools, problems = [], iter([None, "out of memory", None])
    monkeypatch.setattr(step, "_new_process", lambda: ThreadPoolExecutor(1))
    monkeypatch.setattr(step, "_measure_in", lambda pool, *_: pools.append(pool) or Row("", problem=next(problems)))
    assert len(list(step.run_jobs(["tiny"] * 3, ["stock"], torch.device("cpu"), 1))) == 3
    assert pools[0] is pools[1] is not pools[2]


def status_of(rows):
    return command._status(results.Report("cpu", {}, [results.Result(step.CASE, "", "tiny", "bf16", rows)]))


@pytest.mark.parametrize(
    ("contender", "error", "status"),
    [
        ("logitless", None, 0),
        ("logitless", torch.OutOfMemoryError(), 1),
        ("logitless-fp8", None, 0),
        ("logitless-fp8", training.Unavailable("the route is general"), 0),
        ("logitless-fp8", RuntimeError("an illegal memory access"), 1),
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
    rows = [Row("stock", loss=10.0), Row(contender, loss=float("nan"), unavailable=unavailable)]
    step._compare_losses(rows)
    assert status_of(rows) == status


def test_a_contender_with_another_loss_is_not_timed():
    rows = [Row("logitless", loss=10.001), Row("stock", loss=10.0), Row("liger", loss=float("nan"))]
    step._compare_losses(rows)
    assert [row.problem for row in rows] == [None, None, "wrong result: its first loss is nan, and stock's 10.0"]


@pytest.mark.parametrize(("flag", "value"), [("--jobs", "70b"), ("--contenders", "unsloth"), ("--steps", "0")])
def test_a_bad_argument_is_named(capsys, flag, value):
    assert cli.main(["bench", "step", flag, value]) == 2
    assert value in capsys.readouterr().err


def test_the_longest_sequence_on_cpu(tmp_path, capsys):
    saved = tmp_path / "longest.json"
    assert cli.main(["bench", "longest", "--device", "cpu", "--gib", "0.008", "--json", str(saved)]) == 0
    ours, stock = rows = [row for result in results.load(saved).results for row in result.rows]
    assert ours.setting == "torch route" and all(row.tokens >= 64 and row.peak_mib <= 8.192 for row in rows)
    assert f"| stock | {stock.tokens} |" in capsys.readouterr().out
    assert cli.main(["bench", "show", str(saved), "--plot", str(tmp_path / "longest.png")]) == 2
    assert "has no plot" in capsys.readouterr().err


def test_a_length_counts_only_if_one_row_of_it_fits(monkeypatch):
    def peak_mib(trainee, rows, length):
        trainee.step(1, 8)()
        return 1.0 if rows * length <= (64 * 7 if rows == 1 else 64 * 11) else None

    monkeypatch.setattr(longest, "_peak_mib", peak_mib)
    assert longest.measure(JOBS["tiny"], "stock", torch.device("cpu"), None).tokens == 64 * 7


@pytest.mark.parametrize("limit", [0, 1, 2, 37, 64])
def test_the_search_finds_the_limit(limit):
    assert longest.largest(lambda count: count <= limit) == limit


@pytest.mark.parametrize(("options", "words"), [([], "--gib is needed"), (["--gib", "-1"], "not -1")])
def test_the_search_needs_a_sound_limit(capsys, options, words):
    assert cli.main(["bench", "longest", "--device", "cpu", *options]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("message", "fits"), [("CUDA out of memory", 3), ("CUBLAS_STATUS_ALLOC_FAILED", 3), ("illegal address", None)]
)
def test_only_a_failed_allocation_means_too_long(monkeypatch, message, fits):
    def step(trainee, rows, length):
        if rows * length > 3 * 64:
            raise RuntimeError(message)
        return lambda: None

    monkeypatch.setattr(training.Trainee, "step", step)
    row = longest.measure(JOBS["tiny"], "stock", torch.device("cpu"), None)
    assert (row.tokens, row.problem) == ((fits * 64, None) if fits else (None, f"RuntimeError: {message}"))


def test_the_compiled_peer_s_loss_is_compiled_under_lora():
    model = training.Trainee(JOBS["tiny"], "compile", torch.device("cpu")).model.get_base_model()
    assert hasattr(model.loss_function, "_torchdynamo_orig_callable")
