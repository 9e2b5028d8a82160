import warnings

import pytest

from logitless.hf import FallbackWarning


@pytest.fixture(autouse=True)
def quiet_and_strict(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield
