"""What `check` passes, `train` accepts."""

import importlib.util
import json
import os

import pytest
from transformers import TrainingArguments

from logitless.cli import main
from tests.finetune.tiny import infill_rows, run_check, run_train, succeed, write_rows

HAS_STRATEGY = hasattr(TrainingArguments, "train_sampling_strategy")
BY_LENGTH = {"train_sampling_strategy": "group_by_length"} if HAS_STRATEGY else {"group_by_length": True}
BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}


@pytest.fixture
def config(configure, tmp_path):
    return lambda training: configure(training, data=write_rows(tmp_path / "rows.jsonl", infill_rows(8)))


@pytest.mark.parametrize(
    ("training", "key"),
    [
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "lr_scheduler_type"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"min_lr": 1e-5}}, "lr_scheduler_kwargs"),
        ({"lr_scheduler_type": "cosine", "warmup_steps": 2, "lr_scheduler_kwargs": {"num_cycles": "x"}}, "num_cycles"),
        ({"adam_beta2": 1.5}, "adam_beta2"),
        ({"label_smoothing_factor": 1.5}, "label_smoothing_factor"),
        ({"seed": 2**32}, "seed"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 64, "max_steps": -1}, "dataloader_drop_last"),
        ({"dataloader_persistent_workers": True}, "dataloader_persistent_workers"),
        (BEST | {"metric_for_best_model": "accuracy"}, "metric_for_best_model"),
        ({"save_strategy": "best"}, "metric_for_best_model"),
        ({"report_to": "notepad"}, "notepad"),
    ],
)
def test_both_refuse_a_setting_by_name(config, tmp_path, capsys, training, key):
    assert main(["check", str(config(training)), "--json"]) == 1
    assert key in json.loads(capsys.readouterr().out)["error"]
    status, printed = run_train(config(training), capsys)
    assert status == 1 and key in printed.split("error:", 1)[1] and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "training",
    [
        {"label_smoothing_factor": 0.1, "neftune_noise_alpha": 5, "optim": "adafactor", "gradient_checkpointing": True},
        BEST | {"lr_scheduler_type": "reduce_lr_on_plateau", "optim": "sgd", "save_total_limit": 1},
        {
            "lr_scheduler_type": "cosine_with_min_lr",
            "lr_scheduler_kwargs": {"min_lr": 1e-5},
            "dataloader_drop_last": True,
            **BY_LENGTH,
        },
    ],
)
def test_both_accept_sound_settings(config, capsys, no_plot, training):
    assert run_check(config(training), capsys) == (0, [])
    assert "step 4/4  evaluation loss" in succeed(config(training), capsys)


@pytest.mark.parametrize(
    ("training", "package"),
    [
        ({"optim": "galore_adamw"}, "galore_torch"),
        ({"optim": "adamw_bnb_8bit"}, "bitsandbytes"),
        ({"report_to": "mlflow"}, "mlflow"),
    ],
)
def test_a_missing_package_is_a_warning(config, capsys, training, package):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    status, (finding,) = run_check(config(training), capsys)
    assert (status, finding["code"]) == (0, "missing-package") and package in finding["message"].lower()


def test_an_output_folder_in_use_is_a_warning_and_is_left_alone(config, tmp_path, capsys):
    assert run_check(config({}), capsys) == (0, []) and not (tmp_path / "out").exists()
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model.safetensors").touch()
    status, (finding,) = run_check(config({}), capsys)
    assert (status, finding["code"]) == (0, "output-in-use") and os.listdir(tmp_path / "out") == ["model.safetensors"]
