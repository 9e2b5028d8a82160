"""Prove that packed samples cannot see each other in this model, before it trains on any."""

from typing import Any

import torch
from transformers import TrainerCallback

from logitless.finetune.errors import InputError

LENGTH = 8
# Of the logits' spread. A masked token adds exactly nothing, but a mixture of experts may round differently.
LEAK = 0.02


class IsolationProbe(TrainerCallback):
    """Runs once the engine holds the model. A recurrent layer, or attention that ignores positions, fails it."""

    def __init__(self, trainer: Any, ids: list[int]) -> None:
        self.trainer, self.ids = trainer, ids

    @torch.no_grad()
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model = self.trainer.model_wrapped
        one, other, second = torch.tensor(self.ids * 3 * LENGTH, device=args.device)[: 3 * LENGTH].view(3, LENGTH)
        other = one.flip(0) if other.equal(one) else other
        positions = torch.arange(LENGTH, device=args.device).repeat(1, 2)
        model.eval()
        outputs = [
            model(input_ids=torch.cat([first, second])[None], position_ids=positions, use_cache=False)
            for first in (one, other)
        ]
        model.train()
        before, after = (output.logits[0, LENGTH:].float() for output in outputs)
        if (before - after).abs().max() > LEAK * before.std():
            raise InputError("with packing, this model lets a sample see the one before it. Remove `packing`.")
