"""The training jobs of `bench step`. Their models have real sizes and random weights."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Job:
    title: str
    config: dict[str, Any]
    rows: int
    length: int = 2048
    checkpointing: bool = False
    lora: bool = False
    """Rank 16 on every linear layer: fp32 adapters, under autocast."""


def _config(family: str, *sizes: int, tied: bool) -> dict[str, Any]:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return {"model_type": family, **dict(zip(names.split(), sizes, strict=True)), "tie_word_embeddings": tied}


_QWEN_7B = _config("qwen2", 152064, 3584, 18944, 28, 28, 4, tied=False)

JOBS = {
    "0.5b": Job("Qwen2.5-0.5B, full", _config("qwen2", 151936, 896, 4864, 24, 14, 2, tied=True), 8),
    "1b": Job("Llama-3.2-1B, full", _config("llama", 128256, 2048, 8192, 16, 32, 8, tied=True), 8),
    "7b": Job("Qwen2.5-7B, full, checkpointed", _QWEN_7B, 4, checkpointing=True),
    "7b-lora": Job("Qwen2.5-7B, LoRA, checkpointed", _QWEN_7B, 4, checkpointing=True, lora=True),
    "tiny": Job("A tiny Llama, LoRA", _config("llama", 2048, 64, 128, 2, 4, 2, tied=True), 2, 64, lora=True),
}
GPU_JOBS, CPU_JOBS = ("0.5b", "1b", "7b", "7b-lora"), ("tiny",)
CONTENDERS = ("logitless", "stock", "liger", "compile", "logitless-fp8")
