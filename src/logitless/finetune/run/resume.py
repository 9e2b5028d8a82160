"""A resumed run is the same run, or it says what has changed.

Trainer restores the optimizer and the schedule whole, so a new value for one of their settings would be ignored.
"""

import itertools
import json
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from logitless.finetune.config import Config
from logitless.finetune.data.build import Data
from logitless.finetune.errors import InputError
from logitless.finetune.model.adapter import adapter_tensors
from logitless.finetune.model.pretrained import pretrained
from logitless.finetune.model.weights import checksum_of, fingerprint
from logitless.finetune.parallel import ulysses
from logitless.finetune.parallel.engines import deepspeed_settings
from logitless.finetune.run import first_format
from logitless.finetune.run.checkpoints import FORMAT, read_seal

RESTORED = (
    *("optim", "optim_args", "optim_target_modules", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio"),
)
LENGTH = ("max_steps", "num_train_epochs")
# These take effect from the next step on.
APPLIED = (
    *(*LENGTH, "max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha"),
    *("average_tokens_across_devices", "bf16", "fp16"),
)
SAMPLING = ("train_sampling_strategy", "group_by_length", "dataloader_drop_last")
SAMPLES, EVALUATION = "checksum of the samples", "checksum of the evaluation data"
WEIGHTS = "number of rows that an epoch takes from each source"
# Trainer skips as many batches as it had taken, which are other samples once one of these has changed.
ORDER = (SAMPLES, "number of rows", WEIGHTS, "batch size", "seed", "sequence_parallel", *SAMPLING)
HISTORIES = "histories in one batch"
NOT_OF_THE_ADAPTER = ("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping")
BEFORE_TASKS = {"task": "sft", "adapter": None}  # What held for every run whose seal does not say.
OPAQUE = {"model": "model (its weights or its config differ)", "adapter": "adapter to start from"}
START_ANEW = "start a new run with --overwrite or another output_dir"


def settings_of(config: Config, model: Any, data: Data, args: Any) -> dict[str, Any]:
    """Return what a checkpoint records of its run. It has no paths, so that the folder can be moved or published."""
    lora = model.peft_config["default"].to_dict() if config.lora is not None else {}
    settings = {
        "model": fingerprint(pretrained(config, "model")),
        "adapter": config.adapter and checksum_of(adapter_tensors(str(config.adapter))),
        "task": config.task,
        **{f"dpo: {key}": value for key, value in dpo_settings(config).items()},
        "vocabulary size": model.config.get_text_config().vocab_size,
        "lora": config.lora is not None,
        **{f"lora: {key}": value for key, value in lora.items() if key not in NOT_OF_THE_ADAPTER},
        **{key: getattr(args, key) for key in (*RESTORED, *APPLIED, *SAMPLING) if hasattr(args, key)},
        **engine_settings(config, args),
        "quantize": config.quantize,
        "dtype": config.dtype,
        "precision": config.precision,
        SAMPLES: data.totals["train"].checksum,
        EVALUATION: data.totals["eval"].checksum,
        "number of rows": data.totals["train"].rows,
        # As text, since the order of a list does not count here.
        WEIGHTS: str([each.in_an_epoch for each in data.portions]) if config.is_weighted else None,
        "batch size": args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size,
        "seed": config.data_seed,
        "sequence_parallel": ulysses.group_size(config),
    }
    return json.loads(
        json.dumps(settings, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    )


def dpo_settings(config: Config) -> dict[str, Any]:
    if config.task != "dpo":
        return {}
    # As text, since the order of a list does not count here.
    losses = str(list(zip(config.dpo.losses, map(float, config.dpo.loss_weights or itertools.repeat(1)), strict=False)))
    return vars(config.dpo) | {"loss_type": losses, "loss_weights": None}


def engine_settings(config: Config, args: Any) -> dict[str, Any]:
    if not (deepspeed := deepspeed_settings(config)):
        return {"engine": "FSDP" if args.fsdp else "none"}
    own = {f"deepspeed: {key}": deepspeed.get(key) for key in ("optimizer", "scheduler")}
    stage = deepspeed["zero_optimization"]["stage"]
    return {"engine": "DeepSpeed", "ZeRO stage": stage, "number of processes": args.world_size, **own}


def comparable(key: str, value: Any) -> Any:
    if key == "optim":
        return value.removesuffix("_fused")  # Trainer's default depends on the machine, and the state is the same.
    if isinstance(value, list):
        return sorted(value, key=str) or None  # peft writes its sets in any order.
    return value or None


class Resumption(TrainerCallback):
    """Compares a checkpoint's settings with this run's, and applies those that Trainer would take from the former."""

    def __init__(self, checkpoint: Path, settings: dict[str, Any]) -> None:
        self.checkpoint, seal = checkpoint, read_seal(checkpoint)
        self.is_current = seal.get("format") == FORMAT
        earlier = {} if self.is_current else first_format.recorded_settings(checkpoint) | {WEIGHTS: None}
        self.saved = saved = (BEFORE_TASKS if seal else {}) | earlier | seal.get("settings", {})
        self.changes = {
            key: OPAQUE.get(key, f"{key} ({saved[key]}, now {value})")
            for key, value in settings.items()
            if key in saved and comparable(key, saved[key]) != comparable(key, value)
        }
        self.step = json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]

    def check(self, steps: int, ignore_data_skip: bool) -> list[str]:
        """Refuse unless the run can go on to `steps` steps. Return lines that say what is different from here on."""
        changes = {key: text for key, text in self.changes.items() if key != EVALUATION}
        start = f"{self.checkpoint} is from a run with another"
        if fixed := [text for key, text in changes.items() if key not in (*APPLIED, *ORDER, "dtype", "precision")]:
            raise InputError(f"{start} {', '.join(fixed)}. Restore that to continue it, or {START_ANEW}.")
        if not ignore_data_skip and (order := [text for key, text in changes.items() if key in ORDER]):
            is_upgrade = SAMPLES in changes and not self.is_current
            raise InputError(
                f"{start} {', '.join(order)}. "
                + ("An earlier release wrote it, which may have made other samples of the same data. " * is_upgrade)
                + "Restore that, or set `ignore_data_skip: true` under training to go on from its weights with the "
                "data as it is now."
            )
        if self.step > steps or (self.step == steps and changes):
            raise InputError(
                f"{self.checkpoint} is at step {self.step}, and this run ends at step {steps}, so no step is left"
                + (f" to take with another {', '.join(changes.values())}" * bool(changes))
                + f". Raise max_steps or num_train_epochs, or {START_ANEW}."
            )
        lines = [f"Changed since the checkpoint: {', '.join(changes.values())}"] if changes else []
        if EVALUATION in self.changes:
            lines.append("The evaluation data has changed, so the earlier evaluation losses are set aside.")
        elif not self.is_current:
            lines.append("The checkpoint's evaluation losses were means over batches, and are set aside.")
        return lines

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)  # How often to log, evaluate and save.
        if isinstance(lr_scheduler, LambdaLR) and not self.changes.keys().isdisjoint(LENGTH):
            # The next step's rate was worked out for the old length, at whose end it is zero.
            lr_scheduler.last_epoch -= 1
            lr_scheduler.step()
        if EVALUATION in self.changes:
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        if EVALUATION in self.changes or not self.is_current:
            for entry in state.log_history:
                if "eval_loss" in entry:
                    entry["earlier_eval_loss"] = entry.pop("eval_loss")
