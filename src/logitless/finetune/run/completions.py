"""A few greedy completions from the trained model, beside what the data has. They quote it, so they are not saved."""

import dataclasses
import inspect
from collections.abc import Container
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from logitless.finetune.data.store import Stored
from logitless.ops.checks import IGNORE_INDEX

NEW_TOKENS = 32
SHOWN_CHARACTERS = 120


@dataclasses.dataclass(frozen=True)
class Completion:
    source: str
    prompt: str
    expected: str
    generated: str

    def lines(self) -> list[str]:
        return [
            f"Completion for {self.source}",
            f"  after:    {self.prompt[-SHOWN_CHARACTERS:]!r}",
            f"  expected: {self.expected[:SHOWN_CHARACTERS]!r}",
            f"  model:    {self.generated!r}",
        ]


def complete(trainer: Any, stored: Stored, ends: Container[int]) -> Completion:
    ids, is_target = stored.sample.input_ids, stored.sample.labels != IGNORE_INDEX
    end = int(np.flatnonzero(is_target)[-1]) + 1
    start = int(np.flatnonzero(~is_target[:end])[-1]) + 1  # Of the last answer.
    start = max(1, end // 2) if start == 1 else start  # Plain text has no prompt.
    prompt = ids[:start].tolist()
    architecture = trainer.pretrained.config.get_text_config()
    room = (getattr(architecture, "max_position_embeddings", None) or 0) - start
    generated = generate(trainer, prompt, ends, min(NEW_TOKENS, room) if room > 0 else min(NEW_TOKENS, end - start))
    texts = (trainer.processing_class.decode(each) for each in (prompt, ids[start:end].tolist(), generated))
    return Completion(stored.source, *texts)


@torch.no_grad()
def generate(trainer: Any, prompt: list[int], ends: Container[int], most: int) -> list[int]:
    """Through the engine's own call, and in step on all ranks, which `generate` does not manage under every engine."""
    model = trainer.model_wrapped
    model.eval()
    accepted = inspect.signature(type(trainer.pretrained).forward).parameters
    options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
    cache_name = "cache" if "cache" in accepted else "past_key_values"  # transformers is renaming it.
    inputs = {"input_ids": torch.tensor([prompt], device=trainer.args.device)}
    tokens: list[int] = []
    while len(tokens) < most and not (tokens and tokens[-1] in ends):
        output = model(**inputs, **options, use_cache=True)
        token = output.logits[:, -1:].argmax(-1)
        if dist.is_available() and dist.is_initialized():
            dist.broadcast(token, 0)  # A rank that rounded differently would stop at another time.
        tokens.append(int(token))
        if (cache := output.get(cache_name)) is not None:
            inputs = {"input_ids": token, cache_name: cache}
        else:
            inputs = {"input_ids": torch.cat([inputs["input_ids"], token], dim=1)}
    return tokens
