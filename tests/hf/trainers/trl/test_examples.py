"""The preference and RL examples, on a tiny model."""

import runpy
from pathlib import Path

import pytest

from tests.hf.trainers.trl import trl_runs as runs


@pytest.mark.parametrize(("name", "calls"), [("dpo", 6), ("grpo", 8)])
def test_runs_fused(capsys, name, calls):
    runs.saved_model()
    tokenizer = runs.tokenizer()
    tokenizer.save_pretrained("model")
    runpy.run_path(str(Path(__file__).parents[4] / "examples" / f"{name}.py"))["main"]("model")
    assert f"{calls} fused, 0 fell back" in capsys.readouterr().out
