"""The scripts that write the docs' tables must show a failure as one."""

import runpy
from pathlib import Path

import pytest
import transformers

from logitless.hf.head.transform import LogitTransform

SCRIPTS = Path(__file__).parents[2] / "scripts"


def report(path, hardware, outcomes):
    tests = ""
    for case, outcome in outcomes.items():
        facts = {"engine": "DDP", "case": case, "hardware": hardware, "version of transformers": "5.1.2"}
        properties = "".join(f'<property name="{name}" value="{value}"/>' for name, value in facts.items())
        tests += f"<testcase><properties>{properties}</properties>{outcome}</testcase>"
    path.write_text(f"<testsuites><testsuite>{tests}</testsuite></testsuites>")
    return path


def test_the_engine_table_shows_failures_and_leaves_out_skips(tmp_path):
    script = runpy.run_path(str(SCRIPTS / "engine_table.py"))
    reports = [
        report(tmp_path / "cpu.xml", "CPU", {"a": "", "b": "<failure/>", "c": "<skipped/>", "d": "<error/>"}),
        report(tmp_path / "again.xml", "CPU", {"d": ""}),
        report(tmp_path / "gpu.xml", "GPU", {"a": "<error/>"}),
    ]
    lines = script["table"](script["read"](reports))
    assert lines[0] == "| Engine | Driven by | CPU, transformers 5.1 | GPU, transformers 5.1 |"
    assert lines[2] == "| DDP | a plain loop | 2; **failed: DDP: b** | 0; **failed: DDP: a** |"


@pytest.mark.parametrize("model_type", ["gemma2", "granite"])
def test_the_sweep_notices_a_dropped_term(monkeypatch, model_type):
    monkeypatch.syspath_prepend(SCRIPTS)
    examine = runpy.run_path(str(SCRIPTS / "sweep_architectures.py"))["examine"]
    assert examine(transformers.AutoModelForCausalLM, model_type).status == "fused"
    monkeypatch.setattr("logitless.hf.head.probe.ForwardProbe.fit", lambda _: (LogitTransform(), False))
    monkeypatch.setattr("logitless.hf.head.transform._compare", lambda *_: None)
    assert examine(transformers.AutoModelForCausalLM, model_type).status == "wrong"
