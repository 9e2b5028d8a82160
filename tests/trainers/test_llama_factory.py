"""LLaMA-Factory, on a config with `enable_liger_kernel` and without Liger installed."""

import importlib.util
import json

import pytest

from tests.trainers import runs

LAUNCHER = ["python", "-m", "logitless.integrations.llama_factory", "train", "config.yaml"]
CONFIG = {
    "model_name_or_path": "model",
    "stage": "sft",
    "do_train": True,
    "dataset_dir": ".",
    "dataset": "chat",
    "template": "chatml",
    "cutoff_len": 128,
    "output_dir": "out",
    "overwrite_output_dir": True,
    "save_strategy": "no",
    "per_device_train_batch_size": 2,
    "max_steps": 3,
    "learning_rate": 1e-3,
    "report_to": "none",
    "use_cpu": True,
}
TAGS = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}


@pytest.fixture
def folder(tmp_path):
    assert importlib.util.find_spec("liger_kernel") is None
    runs.print_versions("llamafactory", "peft", "accelerate")
    chat = {"file_name": "chat.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": TAGS}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"chat": chat}))
    return runs.prepare(tmp_path, "qwen2")


def both(folder, config, **environment):
    patched = runs.run(folder, "patched", LAUNCHER, config | {"enable_liger_kernel": True}, **environment)
    return patched, runs.run(folder, "stock", ["llamafactory-cli", "train", "config.yaml"], config, **environment)


def test_full_fine_tune_in_bf16_autocast_with_evaluation(folder):
    evaluation = {"val_size": 0.1, "eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 2}
    patched, stock = both(folder, CONFIG | evaluation | {"finetuning_type": "full", "bf16": True})
    # It evaluates after each step, and once more at the end.
    runs.assert_same_training(patched, stock, evaluations=4, tolerances=runs.BF16)


def test_lora_on_two_ranks_that_the_launcher_starts(folder):
    config = CONFIG | {"finetuning_type": "lora", "lora_rank": 4, "ddp_backend": "gloo"}
    patched, stock = both(folder, config, FORCE_TORCHRUN="1", NPROC_PER_NODE="2")
    runs.assert_same_training(patched, stock, ranks=2, engines=("DistributedDataParallel", "LoraModel"))


def test_a_loss_that_reads_logits_is_reported(folder):
    config = CONFIG | {"finetuning_type": "lora", "use_dft_loss": True, "max_steps": 1}
    patched = runs.run(folder, "patched", LAUNCHER, config)
    assert patched.ranks[0]["reports"][0][0] == 0
    assert "is not fused, as Trainer's compute_loss_func reads the logits" in patched.output


def test_the_options_of_patch_from_the_config_and_the_command_line(folder):
    config = CONFIG | {"finetuning_type": "lora", "enable_liger_kernel": True}
    config["logitless"] = runs.OPTIONS | {"graphs": False}
    runs.assert_has_options(runs.run(folder, "patched", [*LAUNCHER, "logitless.graphs=true"], config))
