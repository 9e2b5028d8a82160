"""Put the config's LoRA on a model: a new adapter, or the earlier one that the run goes on from."""

import dataclasses
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import check_target_module_exists

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError, brief
from logitless.finetune.fields import checked_fields
from logitless.finetune.model.adapter import (
    adapter_tensors,
    attached,
    loading_adapter,
    saved_tables,
)
from logitless.finetune.model.new_tokens import (
    NewRows,
    is_named,
    tables_of,
)


def lora_config(config: Config) -> LoraConfig | None:
    if config.lora is None:
        return None
    where = f"{config.file}: lora"
    if not config.adapter and (way := str(config.lora.get("init_lora_weights"))).lower().startswith("pissa_niter"):
        raise InputError(
            f"{where}: init_lora_weights {brief(way)} takes a random part out of the base, so the saved adapter would "
            "not fit it when it is loaded again. Use 'pissa'."
        )
    given = {} if config.adapter else checked_fields(config.lora, LoraConfig, where)
    try:
        if config.adapter:
            stored = LoraConfig.from_pretrained(str(config.adapter))
            return dataclasses.replace(stored, inference_mode=False, base_model_name_or_path=None, revision=None)
        return LoraConfig(**{"task_type": "CAUSAL_LM", **given})
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"{where}: {error}") from error


def with_lora(model: Any, lora: LoraConfig, config: Config) -> Any:
    try:
        return get_peft_model(model, lora)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"{config.file}: lora: {error}") from error


def with_empty_lora(model: Any, config: Config) -> Any:
    """Add LoRA to a model with no weights, to show which modules would train."""
    lora = lora_config(config)
    if lora is None:
        return model
    lora = dataclasses.replace(lora, init_lora_weights=True, use_dora=False)  # The other ways read the weights.
    with torch.device("meta"):
        return with_lora(model, lora, config)


def with_earlier_adapter(base: Any, lora: LoraConfig, config: Config, tokens: int) -> tuple[Any, bool]:
    """Return `base` under the config's adapter, ready to train, and whether that has no frozen tables to save."""
    with loading_adapter(f"{config.file}: cannot load the adapter {config.adapter}"):
        tables = saved_tables(base, adapter_tensors(str(config.adapter)))
        has_tables = not all(is_named(key.removesuffix(".weight"), lora.modules_to_save or ()) for key in tables)
        return attached(base, lora, str(config.adapter), tokens, is_trained=True).train(), not has_tables


def check_new_rows(config: Config, model: Any, rows: NewRows) -> None:
    """peft cannot both put LoRA on a table and train single rows of it."""
    if config.adapter:
        raise InputError(
            f"{config.file}: the data needs new rows for the token ids {brief(sorted({*rows.input, *rows.output}))}, "
            f"which the adapter {config.adapter} cannot take on. Run `logitless merge`, and name its result as model."
        )
    if (lora := lora_config(config)) is None or not lora.target_modules:
        return
    weights = [module.weight for module, _ in tables_of(model, rows)]
    for name, module in model.named_modules():
        if any(getattr(module, "weight", None) is each for each in weights) and check_target_module_exists(lora, name):
            raise InputError(
                f"{config.file}: lora: {name} gets rows for new tokens, which LoRA on it cannot train. "
                "Take it out of target_modules, or move it to modules_to_save to train it whole."
            )
