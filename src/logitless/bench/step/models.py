"""Build a job's model on the device, with the same random weights for every contender, as a peer would prepare it."""

import importlib
from dataclasses import replace
from typing import Any

import peft
import torch
import transformers
from torch import nn

import logitless
from logitless.bench.failures import Unavailable
from logitless.bench.step.attention import register_varlen_attention
from logitless.bench.step.contenders import Contender
from logitless.bench.step.jobs import Job

PEERS_MODULES = {
    "liger": "liger_kernel.transformers",
    "compile": "torch._inductor.compile_fx",
    "compile-fp8": "torchao.float8",
}


def import_libraries(job: Job, contender: Contender) -> None:
    """Import ahead of time what `build_model` would."""
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[job.config["model_type"]]]
    if job.lora and peft.import_utils.is_bnb_available():
        importlib.import_module("bitsandbytes")
    for key in PEERS_MODULES.keys() & {contender.kind, contender.library}:
        importlib.import_module(PEERS_MODULES[key])


def build_model(job: Job, contender: Contender, device: torch.device) -> Any:
    _check_applies(job, contender, device)
    config = transformers.AutoConfig.for_model(**job.config, use_cache=False, max_position_embeddings=job.length)
    if contender.library == "liger":
        getattr(importlib.import_module(PEERS_MODULES["liger"]), f"apply_liger_kernel_to_{config.model_type}")()
    attention = register_varlen_attention(device) if contender.flatten and job.padded else "sdpa"
    torch.manual_seed(0)
    is_large = job.nf4 and "num_experts" in job.config
    with torch.device("meta") if is_large else device:
        base = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, dtype=torch.bfloat16
        )
    if is_large:
        _fill_with_4_bit_experts(base, device)
    if job.checkpointing if contender.checkpointing is None else contender.checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    if job.nf4:
        _quantize(base, device)
    if contender.kind == "compile-fp8":
        _convert_to_fp8(base, job)
    torch.manual_seed(1)  # The conversions above may draw numbers, and the adapters must start alike.
    with device:
        model = peft.get_peft_model(base, peft.LoraConfig(**job.lora_options)) if job.lora else base
    if contender.library == "compile":
        dynamic = len(job.batches) > 1
        base.loss_function = torch.compile(base.loss_function, dynamic=dynamic)
        for layer in base.model.layers:
            layer.compile(dynamic=dynamic)
    return model.train()


def _check_applies(job: Job, contender: Contender, device: torch.device) -> None:
    if device.type != "cuda" and (contender.library == "liger" or contender.kind == "compile-fp8" or contender.cap):
        raise Unavailable("needs a GPU")
    if contender.kind == "compile-fp8" and job.nf4:
        raise Unavailable("torchao's FP8 does not take 4-bit weights")


@torch.no_grad()
def _fill_with_4_bit_experts(model: Any, device: torch.device) -> None:
    """Give an empty model its weights one layer at a time, as loading does, since in 16 bits it would not fit."""
    decoder = model.model
    for part in (*decoder.layers, decoder.embed_tokens, decoder.norm, model.lm_head):
        for weight in part.to_empty(device=device).parameters():
            weight.normal_(std=model.config.initializer_range) if weight.dim() > 1 else weight.fill_(1)
        if hasattr(part, "mlp"):
            logitless.quantize_experts(part)
    decoder.rotary_emb = type(decoder.rotary_emb)(model.config).to(device)


def _quantize(model: Any, device: torch.device) -> None:
    """Leave the decoder as loading in NF4 with nested statistics does, with no checkpoint to load."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name in [name for name, module in model.model.named_modules() if type(module) is nn.Linear]:
        old = model.model.get_submodule(name)
        new = Linear4bit(old.in_features, old.out_features, False, torch.bfloat16, quant_type="nf4", device="meta")
        weight: Any = Params4bit(old.weight.data, False, quant_type="nf4", compress_statistics=True, module=new)
        new.weight, new.bias = weight.to(device), old.bias  # Moving it quantises it, also to where it is.
        model.model.set_submodule(name, new)
    model.is_loaded_in_4bit = True  # PEFT chooses its kind of layer by this.


def _convert_to_fp8(model: Any, job: Job) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # The weight's gradient sums over the tokens, and an FP8 matmul wants a multiple of 16 of them.
    config = replace(Float8LinearConfig.from_recipe_name("tensorwise"), pad_inner_dim=job.padded)
    convert_to_float8_training(model.model, config=config)
