"""Load the model, give it the rows that it lacks, and add LoRA."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from logitless.finetune.config import Config
from logitless.finetune.errors import counted
from logitless.finetune.model.generation import add_stops, generation_config_of
from logitless.finetune.model.lora import lora_config, with_earlier_adapter, with_lora
from logitless.finetune.model.new_tokens import (
    NewRows,
    are_all_new_rows,
    training_rows,
    write_rows,
)
from logitless.finetune.model.pretrained import Pretrained, pretrained
from logitless.finetune.model.quantize import keep_trainable, quantization_options


def load_model(config: Config, args: Any, tokenizer: Any, rows: NewRows, stops: list[int]) -> tuple[Any, list[int]]:
    """Return the model, and those of the tokens `stops` at which its source does not stop."""
    model = load_base(config, args)
    size = model.config.get_text_config().vocab_size
    write_rows(model, tokenizer, rows)
    if config.adapter and (config.adapter / "generation_config.json").is_file():
        model.generation_config = generation_config_of(Pretrained(str(config.adapter), f"cannot load {config.adapter}"))
    new_stops = add_stops(model, stops)
    if (lora := lora_config(config)) is None:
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


def load_base(config: Config, args: Any) -> Any:
    source, dtype = pretrained(config, "model"), weight_dtype(config, args)
    compute = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else dtype
    options = quantization_options(source, config.quantize, compute)
    if config.quantize:
        options["device_map"] = {"": args.device}
    if config.attn_implementation:
        options["attn_implementation"] = config.attn_implementation
    # Under a sharding engine only the first process may have read the weights.
    return load_whole(source, options | {"dtype": dtype}, is_checked=args.process_index == 0)[0]


def load_whole(source: Pretrained, options: dict[str, Any], is_checked: bool = True) -> tuple[Any, list[str]]:
    """Return a model with no weight missing, and the names of the stored tensors that it has left out."""
    model, loading = source.load(AutoModelForCausalLM, **options, output_loading_info=True)
    keep_trainable(model)
    if is_checked and (missing := set(loading["missing_keys"]) & dict(model.named_parameters()).keys()):
        raise source.refusal(describe_missing(missing, loading["unexpected_keys"]))
    return model, sorted(loading["unexpected_keys"])


def describe_missing(missing: Collection[str], unused: Collection[str]) -> str:
    instead = f" It has {counted(len(unused), 'other tensor')}, such as {min(unused)}." if unused else ""
    return (
        f"the checkpoint lacks {len(missing):,} of the model's weights, such as {min(missing)}, "
        f"which would get random values.{instead}"
    )


def weight_dtype(config: Config, args: Any) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    # Trained weights stay in fp32, where small updates are not rounded away. Under LoRA the model's own are frozen,
    # but FSDP needs one dtype for all.
    return torch.bfloat16 if config.lora is not None and args.bf16 and not args.fsdp else torch.float32
