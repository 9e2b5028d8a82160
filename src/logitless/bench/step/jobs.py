"""The training jobs of `bench step`. Their models have real sizes and random weights."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any


@dataclass(frozen=True)
class Job:
    title: str
    config: dict[str, Any]
    batches: tuple[tuple[int, ...], ...]
    """Each batch's row lengths. A pass takes one step on each batch."""
    checkpointing: bool = False
    lora: bool = False
    """On every linear layer of the decoder, and on any experts: fp32 adapters, under autocast."""
    rank: int = 16
    dropout: float = 0.0
    nf4: bool = False
    prompt: int = 0
    """Each `group` of neighbouring rows opens with the same `prompt` tokens, which are no targets."""
    group: int = 1
    slow: bool = False
    """A step takes seconds, so one warms up and one is timed."""

    @property
    def length(self) -> int:
        return max(map(max, self.batches))

    @property
    def tokens(self) -> int:
        """The mean for a step, without padding."""
        return round(statistics.mean(map(sum, self.batches)))

    @property
    def padded(self) -> bool:
        return any(min(rows) < max(rows) for rows in self.batches)

    @property
    def lora_options(self) -> dict[str, Any]:
        """Return the arguments of peft's `LoraConfig`."""
        targets: dict[str, Any] = {"target_modules": "all-linear"}
        if "num_experts" in self.config:
            targets["target_modules"] = ["q_proj", "k_proj", "v_proj", "o_proj"]
            targets["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        return {"r": self.rank, "lora_alpha": 2 * self.rank, "lora_dropout": self.dropout, **targets}

    def shrunken(self) -> "Job":
        """Keep the job's structure, at sizes that a CPU trains in a moment."""
        config = self.config | {key: value for key, value in _TINY.items() if key in self.config}
        factor = max(1, self.length // 64)
        batches = tuple(tuple(max(2, length // factor) for length in rows) for rows in self.batches[:3])
        title = f"{self.title} (shrunken)"
        return replace(self, title=title, config=config, batches=batches, prompt=self.prompt // factor)


def _config(family: str, *sizes: int, tied: bool = False, **others: Any) -> dict[str, Any]:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return {"model_type": family, **dict(zip(names.split(), sizes, strict=True)), "tie_word_embeddings": tied, **others}


def _dense(rows: int, length: int = 2048) -> tuple[tuple[int, ...], ...]:
    return ((length,) * rows,)


def _ragged() -> tuple[tuple[int, ...], ...]:
    rng = random.Random(0)
    return tuple((rng.randint(100, 700), rng.randint(100, 700)) for _ in range(16))


def _lora(title: str, config: dict[str, Any], batches: tuple[tuple[int, ...], ...], **options: Any) -> Job:
    return Job(title, config, batches, checkpointing=True, lora=True, **options)


def _moe(layers: int) -> dict[str, Any]:
    experts = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
    return _config("qwen3_moe", 151936, 2048, 6144, layers, 32, 4, head_dim=128) | experts


_QWEN_05B = _config("qwen2", 151936, 896, 4864, 24, 14, 2, tied=True)
_QWEN_7B = _config("qwen2", 152064, 3584, 18944, 28, 28, 4)
_LLAMA_1B = _config("llama", 128256, 2048, 8192, 16, 32, 8, tied=True)
_LLAMA_8B = _config("llama", 128256, 4096, 14336, 32, 32, 8)
_TINY = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_TINY |= {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
# Quantiles of a log-normal with median 650: 60% of the batch is padding.
_PADDED = ((2048, 1310, 980, 745, 560, 430, 300, 170),)
_PAIRS = ((1280, 1024, 1100, 900, 1200, 960, 1000, 1150),)
_GROUPS = ((2048, 1900, 1850, 1800, 1750, 1700, 1650, 1600),)

JOBS = {
    "qwen0.5b-full": Job("Qwen2.5-0.5B, full fine-tune", _QWEN_05B, _dense(8)),
    "llama1b-full": Job("Llama-3.2-1B, full fine-tune", _LLAMA_1B, _dense(8)),
    "llama1b-lora-short": Job("Llama-3.2-1B, LoRA, 2 rows of 512 tokens", _LLAMA_1B, _dense(2, 512), lora=True),
    "qwen7b-full-ckpt": Job("Qwen2.5-7B, full fine-tune, checkpointed", _QWEN_7B, _dense(4), checkpointing=True),
    "qwen7b-lora-ckpt": _lora("Qwen2.5-7B, LoRA, checkpointed", _QWEN_7B, _dense(4)),
    "qwen7b-lora-dropout": _lora("Qwen2.5-7B, LoRA with dropout", _QWEN_7B, _dense(4), dropout=0.05),
    "qwen7b-lora-padded": _lora("Qwen2.5-7B, LoRA, 60% padding", _QWEN_7B, _PADDED),
    "qwen7b-lora-pairs": _lora("Qwen2.5-7B, LoRA, pairs as in DPO", _QWEN_7B, _PAIRS, prompt=768, group=2),
    "qwen7b-lora-groups": _lora("Qwen2.5-7B, LoRA, a group as in GRPO", _QWEN_7B, _GROUPS, prompt=1536, group=8),
    "qwen7b-qlora": _lora("Qwen2.5-7B, QLoRA", _QWEN_7B, _dense(4), nf4=True),
    "qwen7b-qlora-short": _lora("Qwen2.5-7B, QLoRA, 2 rows of 512 tokens", _QWEN_7B, _dense(2, 512), nf4=True),
    "qwen7b-qlora-ragged": _lora("Qwen2.5-7B, QLoRA, changing lengths", _QWEN_7B, _ragged(), nf4=True),
    "moe-full": Job("Qwen3-30B-A3B (MoE), full fine-tune, 8 of 48 layers", _moe(8), _dense(4)),
    "moe-lora": _lora("Qwen3-30B-A3B (MoE), LoRA, 24 of 48 layers", _moe(24), _dense(4)),
    # At rank 16 the fp32 adapters with their gradients and AdamW's states would take 9.6 GiB.
    "moe-qlora": _lora("Qwen3-30B-A3B (MoE), QLoRA of rank 8", _moe(48), _dense(1), nf4=True, rank=8),
    "llama8b-lora-32k": _lora("Llama-3.1-8B, LoRA, 32K tokens", _LLAMA_8B, _dense(1, 32768), slow=True),
    "llama8b-qlora-32k": _lora("Llama-3.1-8B, QLoRA, 32K tokens", _LLAMA_8B, _dense(1, 32768), nf4=True, slow=True),
    "llama8b-qlora-128k": _lora("Llama-3.1-8B, QLoRA, 128K tokens", _LLAMA_8B, _dense(1, 131072), nf4=True, slow=True),
    "llama8b-3-layers-120k": _lora(
        "Llama-3.1-8B, LoRA, 120K tokens, 3 layers", _LLAMA_8B | {"num_hidden_layers": 3}, _dense(1, 120000), slow=True
    ),
    "tiny": Job("A tiny Llama, LoRA", _config("llama", 2048, 64, 128, 2, 4, 2, tied=True), _dense(2, 64), lora=True),
}
SHORT_NAMES = {"0.5b": "qwen0.5b-full", "1b": "llama1b-full", "7b": "qwen7b-full-ckpt", "7b-lora": "qwen7b-lora-ckpt"}
GPU_JOBS, CPU_JOBS = tuple(SHORT_NAMES), ("tiny",)


def choose_jobs(patterns: Sequence[str]) -> dict[str, Job]:
    """Return the jobs that names or shell-style patterns match, once each, in the order asked for."""
    chosen: dict[str, Job] = {}
    for pattern in patterns:
        found = {name: job for name, job in JOBS.items() if fnmatchcase(name, SHORT_NAMES.get(pattern, pattern))}
        if not found:
            raise ValueError(f"unknown job {pattern!r}: choose from {', '.join(JOBS)}")
        chosen |= found
    return chosen
