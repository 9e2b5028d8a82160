import pytest
import torch

from logitless.bench.results import Row
from logitless.bench.step.busy import busy_time_noted, covered


def test_overlapping_work_counts_once_and_gaps_not_at_all():
    assert covered([(20, 25), (0, 10), (2, 4), (8, 12)]) == 17


@pytest.mark.gpu
def test_the_busy_time_is_that_of_the_kernels():
    row, x = Row(""), torch.ones(2**28, device="cuda")
    with busy_time_noted(row):
        x.neg_()
    assert row.busy_ms > 0 and row.busy_ms == pytest.approx(sum(row.kernels_ms.values()), abs=0.02)
