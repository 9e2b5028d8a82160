import sys

import pytest

from logitless.integrations import llama_factory


def test_a_missing_trainer_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llamafactory", None)
    monkeypatch.setattr(sys, "argv", ["launcher", "train", "config.yaml"])
    with pytest.raises(SystemExit, match="LLaMA-Factory is not installed"):
        llama_factory.main()
