"""TRL's trainers on the GPU in bf16, against the same runs on the model's own logits."""

import pytest

from logitless.hf import scores
from logitless.kernels import hardware
from tests.hf import tiny
from tests.hf.trainers.trl import trl_runs as runs

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::logitless.hf.FallbackWarning")]

SETTINGS = {"use_cpu": False, "bf16": True}
# An accuracy jumps at a rounding, and rewards are differences of the log-probs that are compared here.
SMOOTH = ("loss", "grad_norm", "entropy", "logps")


def smooth_metrics(run):
    return [{name: each for name, each in entry.items() if any(x in name for x in SMOOTH)} for entry in run.logs]


@pytest.mark.parametrize(("kind", "calls"), [("SFT", {"policy": 6}), ("DPO", {"policy": 6, "reference": 6})])
def test_trains_as_on_logits(monkeypatch, tmp_path, kind, calls):
    routes, score = [], scores.score

    def watched(*args, **options):
        result = score(*args, **options)
        routes.append(result[-1].name)
        return result

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scores, "score", watched)
    with runs.on_plain_logits(kind):
        want = runs.run(kind, runs.saved_model(), SETTINGS)
    model = runs.saved_model()
    got = runs.run(kind, model, SETTINGS, patch="before")

    assert (got.fused_calls, got.trl_calls, want.fused_calls) == (calls, 0, {})
    assert routes == ["hopper" if hardware.is_hopper(model.device) else "general"] * sum(calls.values())
    for mine, stock in zip(smooth_metrics(got), smooth_metrics(want), strict=True):
        assert mine and mine == pytest.approx(stock, rel=3e-2)
    error, name = tiny.largest_error(got.update, want.update)
    assert error < 5e-2, f"the update of {name} is off by {error:.1e}"
