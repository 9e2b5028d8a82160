"""Load the model, give it the rows that it lacks, and add LoRA."""

import dataclasses
import functools
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import check_target_module_exists
from transformers import AutoModelForCausalLM, GenerationConfig

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError, brief, counted
from logitless.finetune.fields import checked_fields
from logitless.finetune.model.adapter import ADAPTER_ERRORS, adapter_tensors, attached, one_line, saved_tables
from logitless.finetune.model.new_tokens import (
    NewRows,
    are_all_new_rows,
    is_named,
    tables_of,
    training_rows,
    write_rows,
)
from logitless.finetune.model.pretrained import Pretrained, pretrained
from logitless.finetune.model.quantize import keep_trainable, quantization_options


def load_model(config: Config, args: Any, tokenizer: Any, rows: NewRows, stops: list[int]) -> tuple[Any, list[int]]:
    """Return the model, and those of the tokens `stops` at which its source does not stop."""
    source, dtype = pretrained(config, "model"), weight_dtype(config, args)
    compute = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else dtype
    options = quantization_options(source, config.quantize, compute)
    if config.quantize:
        options["device_map"] = {"": args.device}
    if config.attn_implementation:
        options["attn_implementation"] = config.attn_implementation
    model, loading = source.load(AutoModelForCausalLM, dtype=dtype, **options, output_loading_info=True)
    keep_trainable(model)
    # Under a sharding engine only the first process may have read the weights.
    if args.process_index == 0 and (missing := set(loading["missing_keys"]) & dict(model.named_parameters()).keys()):
        raise source.refusal(describe_missing(missing, loading["unexpected_keys"]))
    size = model.config.get_text_config().vocab_size
    write_rows(model, tokenizer, rows)
    if config.adapter and (config.adapter / "generation_config.json").is_file():
        model.generation_config = generation_config_of(Pretrained(str(config.adapter), f"cannot load {config.adapter}"))
    new_stops = add_stops(model, stops)
    lora = lora_config(config)
    if lora is None:
        return model, new_stops
    if args.gradient_checkpointing:
        # Reentrant checkpointing passes no gradient back through a block whose input needs none.
        model.enable_input_require_grads()
    if config.adapter:
        model, is_in_adapter = with_earlier_adapter(model, lora, config, len(tokenizer))
    else:
        is_in_adapter = are_all_new_rows(model, rows, size)
        model = with_lora(model, training_rows(lora, model, rows), config)
    model.peft_config["default"].revision = config.revision or lora.revision
    if is_in_adapter:
        # After a resize peft would save both tables whole, beside the few rows that it has trained.
        model.save_pretrained = functools.partial(model.save_pretrained, save_embedding_layers=False)
    return model, new_stops


def with_earlier_adapter(base: Any, lora: LoraConfig, config: Config, tokens: int) -> tuple[Any, bool]:
    """Return `base` under the config's adapter, ready to train, and whether that has no frozen tables to save."""
    try:
        tables = saved_tables(base, adapter_tensors(str(config.adapter)))
        has_tables = not all(is_named(key.removesuffix(".weight"), lora.modules_to_save or ()) for key in tables)
        return attached(base, lora, str(config.adapter), tokens, is_trained=True).train(), not has_tables
    except ADAPTER_ERRORS as error:
        raise InputError(f"{config.file}: cannot load the adapter {config.adapter}: {one_line(error)}") from error


def generation_config_of(source: Pretrained) -> GenerationConfig:
    generation = source.load(GenerationConfig)
    vars(generation).pop("trust_remote_code", None)  # Some versions keep it as a setting.
    return generation


def stops_of(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(dict.fromkeys(ids))


def add_stops(model: Any, ids: list[int]) -> list[int]:
    """Add `ids` to the tokens at which `generate` stops, and return those that are new."""
    if getattr(model, "generation_config", None) is None:  # A model with code of its own may have none.
        model.generation_config = GenerationConfig.from_model_config(model.config)
    known = stops_of(model)
    if new := [index for index in ids if index not in known]:
        model.generation_config.eos_token_id = [*known, *new]
    return new


def write_generation_config(generation: GenerationConfig, folder: Path) -> None:
    values = json.loads(generation.to_json_string())
    # The private ones would have it rebuilt from the model's config.
    public = {key: value for key, value in values.items() if not key.startswith("_")}
    (folder / "generation_config.json").write_text(json.dumps(public, indent=2) + "\n")


def describe_missing(missing: Collection[str], unused: Collection[str]) -> str:
    instead = f" It has {counted(len(unused), 'other tensor')}, such as {min(unused)}." if unused else ""
    return (
        f"the checkpoint lacks {len(missing):,} of the model's weights, such as {min(missing)}, "
        f"which would train from random values.{instead}"
    )


def with_lora(model: Any, lora: LoraConfig, config: Config) -> Any:
    try:
        return get_peft_model(model, lora)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"{config.file}: lora: {error}") from error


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
    given = {} if config.adapter else checked_fields(config.lora, LoraConfig, where)
    try:
        if config.adapter:
            stored = LoraConfig.from_pretrained(str(config.adapter))
            return dataclasses.replace(stored, inference_mode=False, base_model_name_or_path=None, revision=None)
        return LoraConfig(**{"task_type": "CAUSAL_LM", **given})
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"{where}: {error}") from error
