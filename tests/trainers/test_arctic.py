"""ArcticTraining, with each sequence split over two ranks, ZeRO-3, and an evaluation after every step."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml

from tests.trainers import runs

SOURCE = {
    "type": "huggingface_instruct",
    "name_or_path": "json",
    "kwargs": {"data_files": "chat.jsonl"},
    "role_mapping": {"user": "messages.role.user", "assistant": "messages.role.assistant"},
}


def recipe(length):
    return {
        "type": "sft",
        "micro_batch_size": 1,
        "exit_iteration": 3,
        "eval_interval": 1,
        "sequence_parallel_size": 2,
        "model": {"type": "liger", "name_or_path": "model", "dtype": "fp32"},
        "optimizer": {"learning_rate": 1e-3},
        "data": {
            "sources": [SOURCE],
            "train_eval_split": [0.9, 0.1],
            "pad_to": "max_length",
            "max_length": length,
            "cache_dir": "data-cache",
            "num_proc": 1,
            "dl_num_workers": 1,
        },
        "logger": {"level": "WARNING"},
        # By default weights this small stay gathered, and a read from outside the head would go unpunished.
        "deepspeed": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}},
    }


def code_line():
    return yaml.safe_load(subprocess.check_output([sys.executable, "-m", "logitless.integrations.arctic"]))


def train(folder, name, config):
    launch = ["--num_gpus", "2", "--master_addr", "127.0.0.1", "--master_port", runs.free_port()]
    return runs.run(folder, name, ["arctic_training", "config.yaml", *launch], config, LOCAL_SIZE="2")


# A conversation has about 50 tokens, so at the greater length the second rank gets only padding.
@pytest.mark.parametrize(("length", "idle_rank"), [(64, False), (128, True)])
def test_sequence_parallel_zero3_with_evaluation(tmp_path, length, idle_rank):
    runs.print_versions("arctic_training", "deepspeed")
    runs.prepare(tmp_path)
    patched = train(tmp_path, "patched", recipe(length) | code_line())
    stock = train(tmp_path, "stock", recipe(length) | {"code": str(runs.HERE / "site" / "arctic_stock.py")})
    first, second = (rank["targets"] for rank in patched.ranks)
    assert all(first) and (not any(second) if idle_rank else all(second))
    runs.assert_same_training(patched, stock, ranks=2, evaluations=6, engines=["ZeRO-3 sequence_parallel=2"])


def test_another_model_type_is_refused():
    from arctic_training.model.hf_factory import HFModelFactory

    from logitless.integrations.arctic import install

    install()
    config = SimpleNamespace(model=SimpleNamespace(type="huggingface"))
    with pytest.raises(ValueError, match="the recipe has huggingface"):
        HFModelFactory.__call__(SimpleNamespace(trainer=SimpleNamespace(config=config)))
