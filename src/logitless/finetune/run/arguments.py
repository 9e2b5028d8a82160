"""Turn the config's `training` section into transformers' TrainingArguments."""

import importlib.util
import os
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers import TrainingArguments

from logitless.compat.cpu_engines import allow_engines_on_cpu
from logitless.finetune.config import Config
from logitless.finetune.errors import InputError, brief
from logitless.finetune.fields import checked_fields
from logitless.finetune.parallel.engines import (
    check_engine_choice,
    engine_arguments,
    launched_processes,
    with_deepspeeds_batch,
    with_deepspeeds_values,
)
from logitless.finetune.parallel.ulysses import parallelism
from logitless.hf.backbone.memory.budget import parse_budget

DEFAULTS = {
    "logging_steps": 10,
    "logging_nan_inf_filter": False,  # The filter logs a healthy-looking loss for a run that has diverged.
    "label_names": ["labels"],  # Trainer cannot read them from the signature of every PEFT model.
    "prediction_loss_only": True,
    "remove_unused_columns": False,
    "report_to": "none",
}
TASK_DEFAULTS = {"dpo": {"learning_rate": 1e-6}}  # As in TRL.
NEEDS_HARDWARE = ("bf16", "fp16", "tf32", "deepspeed", "fsdp", "ddp_", "torch_compile", "parallelism_config")
INPUT_PATHS = ("fsdp_config", "accelerator_config", "resume_from_checkpoint")
POSITIVE = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
)
BELOW = {"seed": 2**32, "data_seed": 2**32, "label_smoothing_factor": 1}
NOT_NEGATIVE = ("learning_rate", "weight_decay", "seed", "data_seed", "dataloader_num_workers")


def training_arguments(config: Config) -> TrainingArguments:
    """This joins the processes and starts the engine's runtime."""
    given = with_deepspeeds_batch(config, checked_training(config), launched_processes())
    engine = engine_arguments(config)
    hardware = hardware_defaults(config, given)
    if engine or given.get("fsdp"):
        check_launcher(config, engine)
        if hardware.get("use_cpu") and not torch.accelerator.is_available():
            allow_engines_on_cpu("deepspeed" in engine)
            engine |= {"use_cpu": False, "ddp_backend": "gloo", "dataloader_pin_memory": False}
    if hardware.get("use_cpu") and launched_processes() > 1:
        # Left alone the device is "cpu:0", onto which earlier versions of Trainer fail to load a checkpoint.
        os.environ.setdefault("ACCELERATE_TORCH_DEVICE", "cpu")
    if engine.get("fsdp") and Version(transformers.__version__) < Version("5.20"):
        engine["fsdp"] = "full_shard auto_wrap"  # How earlier versions of transformers spell it.
    if config.engine == "ulysses":
        engine["parallelism_config"] = parallelism(config)
    args = built(config, hardware | given | engine)
    check_launch(args)
    return args


def check_arguments(config: Config) -> None:
    """Check everything about `training` that does not depend on the machine."""
    cpu_arguments(config)


def cpu_arguments(config: Config, **changes: Any) -> TrainingArguments:
    """Return the arguments for one process on a CPU, without those that need other hardware."""
    given = checked_training(config)
    with_deepspeeds_batch(config, given, processes=None)
    given = {key: value for key, value in given.items() if not key.startswith(NEEDS_HARDWARE)}
    return built(config, given | {"use_cpu": True} | changes)


def checked_training(config: Config) -> dict[str, Any]:
    where = f"{config.file}: training"
    given = dict(config.training)
    # Trainer.train takes `true` for the latest checkpoint, though the field of the same name is typed as a path.
    latest = given.pop("resume_from_checkpoint") if isinstance(given.get("resume_from_checkpoint"), bool) else False
    if isinstance(given.get("fsdp"), bool):  # Typed as text too. `engine_arguments` passes it on.
        del given["fsdp"]
    given = checked_fields(given, TrainingArguments, where)
    given = checked_fields(with_deepspeeds_values(config, given), TrainingArguments, where)
    check_ranges(given, where)
    check_engine_choice(config)
    try:
        parse_budget(config.memory_budget, f"{config.file}: memory")
    except (TypeError, ValueError) as error:
        raise InputError(f"{error}.") from error
    if config.patch and given.get("use_liger_kernel"):
        raise InputError(f"{where}: use_liger_kernel would replace the fused head. Remove it, or set `patch: false`.")
    if given.get("bf16") and given.get("fp16"):
        raise InputError(f"{where}: both bf16 and fp16 are on. Choose one.")
    if config.task == "dpo" and given.get("prediction_loss_only") is False:
        raise InputError(f"{where}: `prediction_loss_only: false` would build logits that nothing reads. Remove it.")
    if config.engine == "ulysses" and given.get("label_smoothing_factor"):
        raise InputError(f"{where}: under Ulysses, Trainer would ignore label_smoothing_factor. Remove it.")
    if given.get("remove_unused_columns"):
        raise InputError(f"{where}: remove_unused_columns would hide the samples' lengths and sources. Remove it.")
    return given | located_paths(config, given) | ({"resume_from_checkpoint": True} if latest else {})


def built(config: Config, given: dict[str, Any]) -> TrainingArguments:
    values = DEFAULTS | TASK_DEFAULTS.get(config.task, {}) | given
    values.setdefault("per_device_eval_batch_size", values.get("per_device_train_batch_size", 8))
    try:
        return TrainingArguments(**values)
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"{config.file}: training: {error}") from error


def check_launcher(config: Config, engine: dict[str, Any]) -> None:
    name = "deepspeed" if "deepspeed" in engine else "fsdp"
    if name == "deepspeed" and importlib.util.find_spec("deepspeed") is None:
        raise InputError(f"{config.file}: this run needs DeepSpeed: pip install deepspeed")
    if "LOCAL_RANK" not in os.environ:
        raise InputError(
            f"{config.file}: {name} needs a launcher: torchrun --nproc-per-node N -m logitless train ... "
            "For one plain process, remove it from the config."
        )


def check_ranges(given: dict[str, Any], where: str) -> None:
    for key, value in given.items():
        if (key in POSITIVE and value <= 0) or (key == "max_steps" and value == 0):
            raise InputError(f"{where}: {key} must be above 0, not {value}.")
        if key in NOT_NEGATIVE and value is not None and value < 0:
            raise InputError(f"{where}: {key} must be at least 0, not {value}.")
        if key in BELOW and value is not None and not 0 <= value < BELOW[key]:
            raise InputError(f"{where}: {key} must be at least 0 and below {BELOW[key]}, not {value}.")


def hardware_defaults(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    if given.get("use_cpu") or not torch.accelerator.is_available():
        # Without this, processes started by torchrun on a CPU each train alone.
        return {"use_cpu": True}
    precision_is_chosen = (
        config.dtype not in ("auto", "bfloat16")
        or not given.keys().isdisjoint(("bf16", "fp16"))
        or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    )
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return {"bf16": True} if has_bf16 and not precision_is_chosen else {}


def located_paths(config: Config, given: dict[str, Any]) -> dict[str, str]:
    paths = {"output_dir": str(config.output_dir)}
    for key in INPUT_PATHS:
        value = given.get(key)
        if isinstance(value, str) and not value.startswith("{"):
            paths[key] = str(config.locate(value))
            if not os.path.exists(paths[key]):
                raise InputError(f"{config.file}: training: {key} is {brief(value)}, but {paths[key]} does not exist.")
    return paths


def check_launch(args: TrainingArguments) -> None:
    launched = launched_processes()
    if launched > 1 and args.world_size == 1:
        raise InputError(
            f"{launched} processes were launched but did not join up, so each would train alone on {args.device}. "
            "Set `use_cpu: true` under training, or launch one process."
        )
