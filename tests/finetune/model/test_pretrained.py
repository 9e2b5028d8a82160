import json
import shutil

import huggingface_hub.constants
import pytest
import torch

import logitless
from tests.finetune.after.commands import command, refusal
from tests.finetune.tiny import run_check, succeed

pytestmark = pytest.mark.usefixtures("no_plot")


def test_a_revision_is_trained_on_recorded_and_merged(configure, tmp_path, model_folder, capsys, monkeypatch):
    """The hub is its cache alone. That has no main branch, so any file read without the revision is missing."""
    repository, commit = tmp_path / "hub" / "models--owner--name", "1" * 40
    shutil.copytree(model_folder, repository / "snapshots" / commit)
    (repository / "snapshots" / commit / "LICENSE").write_text("free")
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    succeed(configure({"max_steps": 1}, model="owner/name", revision="v2", lora={"r": 2}), capsys)
    succeed(configure({"max_steps": 1, "output_dir": "next"}, model="out", base="owner/name"), capsys)
    assert json.loads((tmp_path / "next/adapter_config.json").read_text())["revision"] == "v2"
    command(capsys, "merge", tmp_path / "next", tmp_path / "merged")
    assert (tmp_path / "merged/LICENSE").read_text() == "free"
    assert "is a folder" in refusal(capsys, "check", configure(revision="v2"))


def test_the_attention_is_the_one_named_and_is_checked_first(configure, capsys, monkeypatch):
    seen, patch = [], logitless.patch
    monkeypatch.setattr(logitless, "patch", lambda model, **options: seen.append(model) or patch(model, **options))
    succeed(configure({"max_steps": 1}, attn_implementation="eager"), capsys)
    assert seen[0].config._attn_implementation == "eager"
    assert "Did you mean 'sdpa'" in refusal(capsys, "check", configure(attn_implementation="spda"))
    assert "trust_remote_code" in refusal(capsys, "check", configure(attn_implementation="owner/kernel"))
    status, findings = run_check(configure({"output_dir": "new"}, attn_implementation="flash_attention_2"), capsys)
    assert torch.cuda.is_available() or (status, findings[0]["code"]) == (0, "missing-package")
