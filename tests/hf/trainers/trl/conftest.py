import os
import warnings
from unittest import mock

import pytest

from logitless.hf import FallbackWarning


@pytest.fixture(autouse=True)
def quiet_and_strict(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    # The TrainingArguments of transformers 4 leave their precision in the environment, where the next test finds it.
    with warnings.catch_warnings(), mock.patch.dict(os.environ):
        warnings.simplefilter("error", FallbackWarning)
        yield
