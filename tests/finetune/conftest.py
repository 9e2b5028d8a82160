import os
from unittest import mock

import pytest
from tokenizers import AddedToken

from logitless.finetune.config import config_from
from logitless.finetune.data.build import build_data
from logitless.finetune.data.formats.vocabulary import Vocabulary
from tests.finetune.tiny import (
    LIBRARY,
    QWEN_MARKERS,
    Built,
    save_random_model,
    tiny_llama,
    train_tokenizer,
    write_config,
    write_rows,
)


@pytest.fixture(autouse=True)
def restore_environment(tmp_path_factory):
    """Before transformers 5, TrainingArguments leaves its settings in the environment for the next run to find."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer(LIBRARY / "json", vocab_size=500)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    return save_random_model(tmp_path_factory.mktemp("model"), tiny_llama(), tokenizer)


@pytest.fixture
def configure(tmp_path, model_folder):
    """Writes a config for a short run on the CPU, with the given changes."""

    def write(training=(), **changes):
        settings = {"model": model_folder, "data": LIBRARY / "json", "max_length": 48, "eval_fraction": 0.01}
        settings["completions"] = 0
        short = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 3e-3, "logging_steps": 1}
        return write_config(tmp_path, **settings | changes, training=short | {"use_cpu": True} | dict(training))

    return write


@pytest.fixture(scope="session")
def coder():
    """Has Qwen2.5-Coder's markers, which are not flagged as special there either."""
    tokenizer = train_tokenizer(LIBRARY / "json", vocab_size=500)
    tokenizer.add_tokens([AddedToken(marker, special=False, normalized=False) for marker in QWEN_MARKERS])
    return tokenizer


@pytest.fixture(scope="session")
def coder_folder(tmp_path_factory, coder):
    return save_random_model(tmp_path_factory.mktemp("coder"), tiny_llama(), coder)


@pytest.fixture
def build(tmp_path, coder):
    """Builds rows, or a path, with the given settings."""

    def build_from(data, tokenizer=coder, **settings):
        path = write_rows(tmp_path / "rows.jsonl", data) if isinstance(data, list) else data
        written = {"model": "unused", "data": str(path), "eval_fraction": 0, "max_length": 256} | settings
        config = config_from(written, tmp_path / "config.yaml")
        vocabulary = Vocabulary(tokenizer, config.fim.family, config.fim.level == "repo")
        return Built(build_data(config, vocabulary), vocabulary.extended)

    return build_from


@pytest.fixture
def no_plot(monkeypatch):
    """The plot takes longer than a short run."""
    monkeypatch.setattr("logitless.finetune.train.plot_curves", lambda *_: False)
