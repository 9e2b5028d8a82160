import re
from types import SimpleNamespace

import pytest

from logitless.finetune.run import speed
from tests.finetune.tiny import curve, record_reports, succeed, write_rows


@pytest.mark.parametrize("packing", [False, True])
def test_the_speed_counts_each_real_token_once(configure, tmp_path, capsys, monkeypatch, no_plot, packing):
    ticks = iter(range(10**6))
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))  # So a step takes 1 s.
    rows, reports = [{"text": "import json " * (n % 5 + 1)} for n in range(24)], record_reports(monkeypatch)
    training = {"max_steps": -1, "num_train_epochs": 2, "per_device_train_batch_size": 3}
    printed = succeed(configure(training, data=write_rows(tmp_path / "rows.jsonl", rows), packing=packing), capsys)
    tokens, rates = (
        2 * int(re.search(r"Training data: .*, (\d+) tokens", printed)[1]),
        curve(tmp_path / "out", "tokens_per_second"),
    )
    assert sum(rates) == tokens and f"Speed: {tokens} tokens in 0:00:{len(rates):02} of steps" in printed
    assert re.search(r"step +2/\d+ .* tokens/s  peak \d+\.\d GiB  0:00:\d\d left", printed)
    skipped = 1 - reports[0].tokens_computed / reports[0].tokens_given
    assert f"In all, unpadding skipped {skipped:.0%}" in printed and "So far unpadding" in printed


def test_the_time_left_leaves_out_the_slow_first_step(monkeypatch):
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: 106.0))
    meter = speed.Speed(None)
    meter.first = 11, 100.0
    assert meter.seconds_left(SimpleNamespace(global_step=14, max_steps=20)) == 12
