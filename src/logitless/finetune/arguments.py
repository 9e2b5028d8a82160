"""Turn the config's `training` section into transformers' TrainingArguments."""

import os
from typing import Any

import torch
from transformers import TrainingArguments

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError, brief
from logitless.finetune.fields import checked_fields

DEFAULTS = {
    "logging_steps": 10,
    "logging_nan_inf_filter": False,  # The filter logs a healthy-looking loss for a run that has diverged.
    "label_names": ["labels"],  # Trainer cannot read them from the signature of every PEFT model.
    "prediction_loss_only": True,
    "report_to": "none",
}
INPUT_PATHS = ("deepspeed", "fsdp_config", "accelerator_config", "resume_from_checkpoint")
POSITIVE = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
)
NOT_NEGATIVE = ("learning_rate", "weight_decay", "seed", "data_seed", "dataloader_num_workers")


def training_arguments(config: Config) -> TrainingArguments:
    where = f"{config.file}: training"
    given = dict(config.training)
    # Trainer.train takes `true` for the latest checkpoint, though the field of the same name is typed as a path.
    latest = given.pop("resume_from_checkpoint") if isinstance(given.get("resume_from_checkpoint"), bool) else False
    given = checked_fields(given, TrainingArguments, where)
    check_ranges(given, where)
    if config.patch and given.get("use_liger_kernel"):
        raise InputError(f"{where}: use_liger_kernel would replace the fused head. Remove it, or set `patch: false`.")
    values = DEFAULTS | hardware_defaults(config, given) | given | located_paths(config, given)
    values.setdefault("per_device_eval_batch_size", values.get("per_device_train_batch_size", 8))
    try:
        args = TrainingArguments(**values)
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"{where}: {error}") from error
    args.resume_from_checkpoint = latest or args.resume_from_checkpoint
    check_launch(args)
    return args


def check_ranges(given: dict[str, Any], where: str) -> None:
    for key, value in given.items():
        if (key in POSITIVE and value <= 0) or (key == "max_steps" and value == 0):
            raise InputError(f"{where}: {key} must be above 0, not {value}.")
        if key in NOT_NEGATIVE and value is not None and value < 0:
            raise InputError(f"{where}: {key} must be at least 0, not {value}.")


def hardware_defaults(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    if given.get("use_cpu") or not torch.accelerator.is_available():
        # Without this, processes started by torchrun on a CPU each train alone.
        return {"use_cpu": True}
    precision_is_chosen = (
        config.dtype not in ("auto", "bfloat16")
        or not given.keys().isdisjoint(("bf16", "fp16", "deepspeed"))
        or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    )
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return {"bf16": True} if has_bf16 and not precision_is_chosen else {}


def located_paths(config: Config, given: dict[str, Any]) -> dict[str, str]:
    paths = {"output_dir": str(config.locate(given.get("output_dir") or "out"))}
    for key in INPUT_PATHS:
        value = given.get(key)
        if isinstance(value, str) and not value.startswith("{"):
            paths[key] = str(config.locate(value))
            if not os.path.exists(paths[key]):
                raise InputError(f"{config.file}: training: {key} is {brief(value)}, but {paths[key]} does not exist.")
    return paths


def check_launch(args: TrainingArguments) -> None:
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if launched > 1 and args.world_size == 1:
        raise InputError(
            f"{launched} processes were launched but did not join up, so each would train alone on {args.device}. "
            "Set `use_cpu: true` under training, or launch one process."
        )
