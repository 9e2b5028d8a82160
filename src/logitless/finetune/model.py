"""Load the tokenizer and the model, and add LoRA. No code from a model's repository is ever run."""

import os
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from logitless.finetune.config import Config
from logitless.finetune.data import Data
from logitless.finetune.errors import InputError, brief
from logitless.finetune.fields import checked_fields


def load_tokenizer(config: Config) -> Any:
    return load(AutoTokenizer, config, "tokenizer" if config.tokenizer else "model")


def load_architecture(config: Config) -> Any:
    if os.path.isfile(config.locate(config.model) / "adapter_config.json"):
        raise InputError(
            f"{config.file}: model {brief(config.model)} is an adapter. Name its base model, or merge the two first."
        )
    return load(AutoConfig, config, "model").get_text_config()


def load_model(config: Config, args: Any, lora: LoraConfig | None) -> Any:
    model = load(AutoModelForCausalLM, config, "model", dtype=weight_dtype(config, args))
    if lora is None:
        return model
    if args.gradient_checkpointing:
        # Reentrant checkpointing passes no gradient back through a block whose input needs none.
        model.enable_input_require_grads()
    try:
        return get_peft_model(model, lora)
    except (ValueError, TypeError) as error:
        raise InputError(f"{config.file}: lora: {error}") from error


def load(auto_class: Any, config: Config, key: str, **options: Any) -> Any:
    name = getattr(config, key)
    folder = os.path.abspath(config.locate(name))
    is_local = os.path.isdir(folder)
    if not is_local and (name.startswith((".", "/", "~")) or name.count("/") > 1 or os.path.exists(name)):
        raise InputError(f"{config.file}: {key} is {brief(name)}, but {folder} is not a folder.")
    try:
        return auto_class.from_pretrained(folder if is_local else name, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        source = f"from {folder}" if is_local else f"from the hub (and {folder} is not a folder)"
        reason = (
            "it needs code from its repository, which is never run." if "trust_remote_code" in str(error) else error
        )
        raise InputError(f"{config.file}: cannot load {key} {brief(name)} {source}: {reason}") from error


def weight_dtype(config: Config, args: Any) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    # Trained weights stay in fp32, where small updates are not rounded away. Under LoRA the model's own are frozen.
    return torch.bfloat16 if config.lora is not None and args.bf16 else torch.float32


def lora_config(config: Config) -> LoraConfig | None:
    if config.lora is None:
        return None
    where = f"{config.file}: lora"
    given = checked_fields(config.lora, LoraConfig, where)
    try:
        return LoraConfig(**{"task_type": "CAUSAL_LM", **given})
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"{where}: {error}") from error


def check_fit(config: Config, architecture: Any, data: Data, tokenizer: Any) -> None:
    """Refuse data that would index past an embedding, which on a GPU is a device-side assert that names nothing."""
    rows = getattr(architecture, "vocab_size", None)
    if rows is not None and data.largest_id >= rows:
        raise InputError(
            f"the data has the token {brief(tokenizer.convert_ids_to_tokens(data.largest_id))} with id "
            f"{data.largest_id}, but {config.model} has only {rows} embeddings. Use the model's own tokenizer."
        )
    positions = getattr(architecture, "max_position_embeddings", None)
    is_rotary = any(getattr(architecture, name, None) for name in ("rope_parameters", "rope_theta"))
    if positions and positions > 0 and not is_rotary and data.longest > positions:
        raise InputError(
            f"{config.file}: max_length is {config.max_length} and a sample has {data.longest} tokens, "
            f"but {config.model} has only {positions} positions. Set max_length to at most {positions}."
        )
