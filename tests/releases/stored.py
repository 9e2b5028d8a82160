"""Where a release's files are stored, and when they can be opened."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

RELEASE = Path(__file__).parent / "7027d85"
MANUAL = json.loads((RELEASE / "manual.json").read_text())

same_libraries = pytest.mark.skipif(
    any(version(name).split(".")[:2] != MANUAL["versions"][name].split(".")[:2] for name in ("transformers", "peft")),
    reason=f"transformers and peft open their own files only in the versions that wrote them: {MANUAL['versions']}",
)
