"""Load the model, give it the rows that it lacks, and add LoRA."""

import dataclasses
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError
from logitless.finetune.fields import checked_fields
from logitless.finetune.model.new_tokens import NewRows, training_rows, write_rows
from logitless.finetune.model.pretrained import pretrained


def load_model(config: Config, args: Any, tokenizer: Any, rows: NewRows) -> Any:
    model = pretrained(config, "model").load(AutoModelForCausalLM, dtype=weight_dtype(config, args))
    write_rows(model, tokenizer, rows)
    lora = lora_config(config)
    if lora is None:
        return model
    if args.gradient_checkpointing:
        # Reentrant checkpointing passes no gradient back through a block whose input needs none.
        model.enable_input_require_grads()
    return with_lora(model, training_rows(lora, model, rows), config)


def with_lora(model: Any, lora: LoraConfig, config: Config) -> Any:
    try:
        return get_peft_model(model, lora)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"{config.file}: lora: {error}") from error


def with_empty_lora(model: Any, config: Config) -> Any:
    """For a model with no weights: it shows which modules would train."""
    lora = lora_config(config)
    if lora is None:
        return model
    lora = dataclasses.replace(lora, init_lora_weights=True, use_dora=False)  # The other ways read the weights.
    with torch.device("meta"):
        return with_lora(model, lora, config)


def weight_dtype(config: Config, args: Any) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    # Trained weights stay in fp32, where small updates are not rounded away. Under LoRA the model's own are frozen,
    # but FSDP needs one dtype for all.
    return torch.bfloat16 if config.lora is not None and args.bf16 and not args.fsdp else torch.float32


def lora_config(config: Config) -> LoraConfig | None:
    if config.lora is None:
        return None
    where = f"{config.file}: lora"
    given = checked_fields(config.lora, LoraConfig, where)
    try:
        return LoraConfig(**{"task_type": "CAUSAL_LM", **given})
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"{where}: {error}") from error
