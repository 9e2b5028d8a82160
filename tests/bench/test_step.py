import pytest

from logitless import cli
from logitless.bench import results, step
from logitless.bench.results import Row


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


def test_a_contender_with_another_loss_is_not_timed():
    rows = [Row("logitless", loss=10.001), Row("stock", loss=10.0), Row("liger", loss=float("nan"))]
    step._compare_losses(rows)
    assert [row.problem for row in rows] == [None, None, "wrong result: its first loss is nan, and stock's 10.0"]


@pytest.mark.parametrize(("flag", "value"), [("--jobs", "70b"), ("--contenders", "unsloth"), ("--steps", "0")])
def test_a_bad_argument_is_named(capsys, flag, value):
    assert cli.main(["bench", "step", flag, value]) == 2
    assert value in capsys.readouterr().err
