import pytest
import torch

from logitless import cli
from logitless.bench import results
from logitless.bench.step import longest
from logitless.bench.step.contenders import parse_contender
from logitless.bench.step.jobs import JOBS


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
        return 1.0 if rows * length <= (64 * 7 if rows == 1 else 64 * 11) else None

    monkeypatch.setattr(longest, "_peak_mib", peak_mib)
    assert longest.measure(JOBS["tiny"], parse_contender("stock"), torch.device("cpu"), None).tokens == 64 * 7


@pytest.mark.parametrize("limit", [0, 1, 2, 37, 64])
def test_the_search_finds_the_limit(limit):
    assert longest.largest(lambda count: count <= limit) == limit


@pytest.mark.parametrize(("options", "words"), [([], "--gib is needed"), (["--gib", "-1"], "not -1")])
def test_the_search_needs_a_sound_limit(capsys, options, words):
    assert cli.main(["bench", "longest", "--device", "cpu", *options]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("message", "fits"),
    [("CUDA out of memory", 3), ("CUBLAS_STATUS_ALLOC_FAILED", 3), ("refused", 3), ("illegal address", None)],
)
def test_only_a_failed_allocation_means_too_long(monkeypatch, message, fits):
    def step(trainee, rows, length):
        if rows * length > 3 * 64:
            raise (torch.OutOfMemoryError if message == "refused" else RuntimeError)(message)
        return lambda: None

    monkeypatch.setattr(longest, "_step", step)
    row = longest.measure(JOBS["tiny"], parse_contender("stock"), torch.device("cpu"), None)
    assert (row.tokens, row.problem) == ((fits * 64, None) if fits else (None, f"RuntimeError: {message}"))
