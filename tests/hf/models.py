"""Variants of the tiny models that several test modules use."""

import peft
import torch
import transformers

from tests.hf import tiny
from tests.ops import setups


def on_device(*models):
    return [model.to(setups.DEVICE) for model in models]


def batch(seed=0):
    return tiny.batch(seed, device=setups.DEVICE)


def with_lora(model, **options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options})
    return tiny.fill(peft.get_peft_model(model, config))


def subclass(module, forward):
    module.__class__ = type(f"Odd{type(module).__name__}", (type(module),), {"forward": forward})


def some_ids(labels):
    """Four different ids for each position. The label is the first, and every other row's last is padding."""
    ids = (labels.clamp(min=0)[..., None] + torch.tensor([0, 7, 19, 40])) % tiny.VOCAB
    ids[::2, :, -1] = -1
    return ids


def gradients(model, scores, names):
    generator = torch.Generator().manual_seed(0)
    model.zero_grad()
    sum((scores[name] * torch.randn(scores[name].shape, generator=generator)).sum() for name in names).backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


class Aligned(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, **kwargs):
        return super().forward(input_ids=input_ids, labels=labels, shift_labels=labels, **kwargs)


ROWS = [{name: each[0] for name, each in tiny.batch(seed, rows=1).items()} for seed in range(8)]
