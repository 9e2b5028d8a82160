from pathlib import Path

import pytest

from logitless.bench import results
from logitless.bench.results import NOT_REPLAYED, Report, Result, Row
from logitless.bench.step.plot import choose_bars, draw


def job(*rows):
    return Result("step", "A model, LoRA", "job", "bf16", list(rows))


def labels(*jobs):
    (axes,) = draw(Report("Some card", {}, list(jobs))).axes
    return {text.get_text(): text.get_fontweight() for text in axes.texts}


def test_the_fastest_exact_and_fp8_rows_are_set_against_the_fastest_exact_peer():
    times = {"compile-fp8": 80, "stock": 200, "liger": 120, "logitless": 100, "logitless:memory=auto": 60}
    times |= {"logitless-fp8": 50, "logitless:precision=fp8-all": 40, "logitless:tree=old": 10}
    left_out = Row("compile", ms=1, problem="wrong result"), Row("liger-best", problem="out of memory"), Row("liger")
    bars = choose_bars(job(*left_out, *(Row(name, ms=ms) for name, ms in times.items())))
    assert [(bar.row.contender, bar.speed, bar.ours, bar.fp8) for bar in bars] == [
        ("logitless:memory=auto", 2, True, False),
        ("liger", 1, False, False),
        ("logitless:precision=fp8-all", 3, True, True),
        ("compile-fp8", 1.5, False, True),
    ]


def test_the_winner_is_bold_whoever_it_is_and_fp8_wins_nothing_from_an_exact_row():
    found = labels(job(Row("logitless", ms=100), Row("compile", "flattened", ms=90), Row("logitless-fp8", ms=45)))
    assert found["0.90  logitless"] == found['2.00  logitless, precision="fp8"'] == "normal"
    assert found["1.00  torch.compile, flattened"] == "bold"


@pytest.mark.parametrize(
    ("setting", "label"),
    [("hopper route", "graphs, memory=24GiB (4.0 GiB)"), (NOT_REPLAYED, "memory=24GiB (3.0 GiB)")],
)
def test_a_label_names_the_options_that_took_effect_and_counts_the_graphs_pool(setting, label):
    ours = Row(
        "logitless:graphs=True:memory=24GiB:cap=24", setting, 50, peak_mib=3072, reserved_mib=4096, recording_s=1
    )
    assert f"2.00  logitless, {label}" in labels(job(ours, Row("stock", ms=100)))


def test_fp8_is_hatched_and_the_patch_without_options_is_marked():
    times = {"logitless": 80, "logitless:graphs=True": 25, "stock": 100, "compile-fp8": 50}
    (axes,) = draw(Report("", {}, [job(*(Row(name, ms=ms) for name, ms in times.items()))])).axes
    assert [(bar.get_width(), bool(bar.get_hatch())) for bar in axes.patches] == [(4, False), (1, False), (2, True)]
    assert [line.get_xdata()[0] for line in axes.lines if line.get_marker() == "|"] == [1.25]


def test_a_job_with_no_exact_peer_claims_no_ratio_and_one_with_no_time_is_left_out():
    alone, failed = job(Row("logitless", ms=100), Row("logitless:tree=old", ms=300)), job(Row("stock", problem="full"))
    assert list(labels(failed, alone)) == ["A model", "LoRA", "100 ms, no exact peer:  logitless"]
    with pytest.raises(ValueError, match="nothing to plot"):
        labels(failed)


def test_every_label_of_a_real_run_is_inside_the_figure():
    figure = draw(results.load(Path(__file__).parents[3] / "docs/results/step.json"))
    figure.draw_without_rendering()
    texts = [*figure.axes[0].texts, *figure.texts]
    assert len(texts) > 20 and all(text.get_window_extent().x1 <= figure.bbox.x1 for text in texts)
