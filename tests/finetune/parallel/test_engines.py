import json

import pytest
import torch

from logitless.cli import main
from logitless.finetune.config import read_config
from logitless.finetune.errors import InputError
from logitless.finetune.parallel.engines import deepspeed_settings, with_deepspeeds_batch
from logitless.finetune.run.arguments import checked_training, hardware_defaults
from tests.finetune.tiny import run_check, write_config


@pytest.fixture
def config(tmp_path):
    def of(deepspeed, **training):
        settings = {"model": "m", "data": ".", "engine": "zero2", "training": training | {"deepspeed": deepspeed}}
        return read_config(write_config(tmp_path, **settings))

    return of


@pytest.mark.parametrize(
    ("deepspeed", "precision"),
    [
        ({"zero_optimization": {"reduce_bucket_size": 9}}, {"bf16": True}),
        ({"bf16": {"enabled": "auto"}, "fp16": {"loss_scale": 0}}, {"bf16": True}),
        ({"bf16": {"enabled": True}}, {"bf16": True}),
        ({"bfloat16": {"enabled": True}}, {"bf16": True}),
        ({"bf16": {"enabled": False}}, {"bf16": False}),
        ({"fp16": {"enabled": True}}, {"fp16": True}),
    ],
)
def test_the_precision_on_a_gpu(config, monkeypatch, deepspeed, precision):
    for owner, name in (
        (torch.accelerator, "is_available"),
        (torch.cuda, "is_available"),
        (torch.cuda, "is_bf16_supported"),
    ):
        monkeypatch.setattr(owner, name, lambda **_: True)
    given = checked_training(config(deepspeed))
    values = hardware_defaults(config(deepspeed), given) | given
    assert {key: values[key] for key in ("bf16", "fp16") if key in values} == precision
    assert "bfloat16" not in deepspeed_settings(config(deepspeed))


def test_deepspeeds_own_values_become_the_runs(config):
    adam = {"type": "AdamW", "params": {"lr": 0.1, "betas": [0.8, 0.9], "eps": "auto"}}
    given = checked_training(config({"gradient_clipping": 0.5, "gradient_accumulation_steps": 2, "optimizer": adam}))
    wanted = {"max_grad_norm": 0.5, "gradient_accumulation_steps": 2, "learning_rate": 0.1, "adam_beta1": 0.8}
    assert given.items() >= wanted.items() and "adam_epsilon" not in given


def test_deepspeeds_total_batch_is_split_as_it_would_split_it(config):
    total, size, steps = config({"train_batch_size": 24}), "per_device_train_batch_size", "gradient_accumulation_steps"
    assert with_deepspeeds_batch(total, {}, 2) == {size: 12}
    assert (
        with_deepspeeds_batch(total, {size: 4}, 2) == with_deepspeeds_batch(total, {steps: 3}, 2) == {size: 4, steps: 3}
    )
    with pytest.raises(InputError, match=r"train_batch_size 24, which does not follow from .* and 1 process"):
        with_deepspeeds_batch(total, {size: 4, steps: 3}, 1)


@pytest.mark.parametrize(
    ("training", "engine", "message"),
    [
        ({"deepspeed": {"gradient_clipping": 0.5}, "max_grad_norm": 1}, "zero2", "max_grad_norm is 1, but the Deep"),
        ({"deepspeed": {"train_batch_size": 6}}, "zero2", "train_batch_size 6"),
        ({"deepspeed": {"fp16": {"enabled": True}}, "bf16": True}, "zero2", "both bf16 and fp16"),
        ({"deepspeed": {"bf16": {"enabled": False}, "bfloat16": {"enabled": True}}}, "zero2", "one setting"),
        ({"label_smoothing_factor": 0.1}, "ulysses", "would ignore label_smoothing_factor"),
    ],
)
def test_the_check_refuses_a_conflict(configure, capsys, training, engine, message):
    assert main(["check", str(configure(training, engine=engine)), "--json"]) == 1
    assert message in json.loads(capsys.readouterr().out)["error"]


@pytest.mark.parametrize(("version", "codes"), [("0.18.1", ["deepspeed-too-old"]), ("0.18.2", [])])
def test_ulysses_needs_a_deepspeed_that_has_it(configure, capsys, version, codes):
    _, findings = run_check(configure(engine="ulysses"), capsys, "--deepspeed-version", version)
    assert [each["code"] for each in findings if each["severity"] == "error"] == codes
