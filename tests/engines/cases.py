"""What is trained, whatever the engine: the model, its adapter, its batches, and when it is patched."""

from dataclasses import dataclass, field

import peft
import torch

from tests.hf import tiny


@dataclass(frozen=True)
class Case:
    name: str
    family: str = "llama"
    config: dict = field(default_factory=dict)
    lora: dict | None = None
    prompt_tuning: bool = False
    checkpointing: bool = False
    packed: bool = False
    """Each row holds two samples, told apart by their positions."""
    uneven: bool = False
    """The last rank has no target at all, and each other rank has 320."""
    evaluate: bool = False
    """An evaluation comes before each step."""
    micro_batches: int = 1
    smoothing: float = 0.0
    patch_at: str = "adapted"
    """Once the model is "built", "adapted" by PEFT, or "wrapped" by the engine."""

    def model_config(self):
        return tiny.config(self.family, **self.config)

    def adapt(self, model):
        if self.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.prompt_tuning:
            return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
        if self.lora is not None:
            settings = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "v_proj"], **self.lora}
            return peft.get_peft_model(model, peft.LoraConfig(**settings))
        return model

    def batch(self, seed, *, empty=False):
        if self.uneven:
            ids = tiny.batch(seed, length=161)["input_ids"]
            # Without a count the stock model divides 0 by 0 on the empty rank.
            labels = torch.full_like(ids, -100) if empty else ids
            return {"input_ids": ids, "labels": labels, "num_items_in_batch": torch.tensor(320)}
        batch = tiny.batch(seed)
        if self.packed:
            batch["position_ids"] = torch.cat([torch.arange(5), torch.arange(tiny.LENGTH - 5)]).repeat(tiny.BATCH, 1)
            batch["labels"][:, 5] = -100
        return batch


_TIED = {"tie_word_embeddings": True}
_SAVED = {"modules_to_save": ["embed_tokens", "lm_head"]}
_ON_HEAD = {"target_modules": ["q_proj", "lm_head"], "lora_alpha": 6}

UNTIED = Case("untied, an evaluation before each step", evaluate=True)
TIED = Case("tied", config=_TIED)
BIAS = Case("bias", "phi")
SOFT_CAP = Case("soft-cap", "gemma2", {"final_logit_softcapping": 2.0})
UNEVEN = Case("a rank with no targets", uneven=True)
ACCUMULATED = Case("4 micro-batches", micro_batches=4)
ACCUMULATED_TIED = Case("4 micro-batches, tied", config=_TIED, micro_batches=4)
SMOOTHED = Case("label smoothing", smoothing=0.1)
LATE = Case("patched after the engine", patch_at="wrapped")
LORA = Case("LoRA, patched before PEFT", lora={}, patch_at="built")
LORA_ON_HEAD = Case("LoRA on the head", lora=_ON_HEAD)
LORA_ON_HEAD_LATE = Case("LoRA on the head, patched after the engine", lora=_ON_HEAD, patch_at="wrapped")
SAVED = Case("modules_to_save, patched before PEFT", lora=_SAVED, patch_at="built")
SAVED_PACKED = Case("modules_to_save, checkpointing, packed", lora=_SAVED, checkpointing=True, packed=True)
TOKENS = Case("trainable tokens", config=_TIED, lora={"trainable_token_indices": [5, 200]})
PROMPT = Case("prompt tuning", prompt_tuning=True)
