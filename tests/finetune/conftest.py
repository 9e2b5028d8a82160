import os
from unittest import mock

import pytest

from tests.finetune.tiny import LIBRARY, save_random_model, tiny_llama, train_tokenizer, write_config


@pytest.fixture(autouse=True)
def restore_environment():
    """Before transformers 5, TrainingArguments leaves its settings in the environment for the next run to find."""
    with mock.patch.dict(os.environ):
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
        short = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 3e-3, "logging_steps": 1}
        return write_config(tmp_path, **settings | changes, training=short | {"use_cpu": True} | dict(training))

    return write
