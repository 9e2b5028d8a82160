"""Supervised fine-tuning: its batches, its trainer, and the proof that packed samples cannot see each other."""

import dataclasses
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from logitless.compat.deepspeed import is_gathered
from logitless.finetune.config import Config
from logitless.finetune.data.build import Data
from logitless.finetune.data.histories import HistorySampler, related
from logitless.finetune.data.mixing import MixSampler
from logitless.finetune.errors import InputError
from logitless.finetune.parallel import ulysses
from logitless.finetune.run.trainer import RunTrainer
from logitless.finetune.tasks.target_mean import TargetMeanTrainer
from logitless.ops.checks import IGNORE_INDEX

PROBE_LENGTH = 8
# Of the logits' spread. A masked token adds exactly nothing, but experts that get other tokens may round differently.
EXPERTS_ROUNDING = 0.02


def build_trainer(config: Config, model: Any, tokenizer: Any, data: Data, args: Any) -> TargetMeanTrainer:
    group = ulysses.group_size(config)
    trainer = TargetMeanTrainer(
        config,
        model,
        args=args,
        train_dataset=data.dataset("train"),
        eval_dataset=data.dataset("eval"),
        data_collator=Collator(tokenizer.pad_token_id or 0, config.packing or group > 1, group),
        processing_class=tokenizer,
    )
    if config.packing:
        trainer.add_callback(IsolationProbe(trainer, list(data.uses["input"])[:64]))
    trainer.shuffler = sampler_for(trainer, data, run_sizes(trainer, data) if not config.packing and group == 1 else [])
    if group > 1:
        ulysses.make_resumable(trainer, group)
    return trainer


def run_sizes(trainer: TargetMeanTrainer, data: Data) -> list[int]:
    """Size the runs of rows with one history, if any. This ignores `unpad`, which must not change what a run learns."""
    rows = trainer.train_dataset
    if trainer.args.train_batch_size == 1 or rows is None or np.diff(rows.data["document"].to_numpy()).all():
        return []
    sizes = list(map(len, related(data.samples("train"))))
    return sizes if len(sizes) < len(rows) else []


def sampler_for(trainer: RunTrainer, data: Data, sizes: list[int]) -> HistorySampler | None:
    """Return None where Trainer's own shuffle will do."""
    order = trainer.args.train_batch_size, trainer.config.data_seed, lambda: int(trainer.state.epoch or 0)
    if trainer.config.is_weighted:
        return MixSampler(data.portions, sizes or [1] * data.totals["train"].rows, *order)
    return HistorySampler(sizes, *order) if sizes else None


@dataclasses.dataclass(frozen=True)
class Collator:
    """Pads rows into a batch. transformers' collators need a pad token, which would change the saved tokenizer."""

    pad_id: int
    # Given positions that restart, and no mask or cache, transformers lets a token attend only to its own sample.
    by_position: bool = False
    multiple: int = 1

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        longest = max(len(row["input_ids"]) for row in rows)
        width = longest + -longest % self.multiple

        def padded(lists: list[list[int]], value: int) -> torch.Tensor:
            return torch.tensor([each + [value] * (width - len(each)) for each in lists])

        batch = {
            "input_ids": padded([row["input_ids"] for row in rows], self.pad_id),
            "labels": padded([row["labels"] for row in rows], IGNORE_INDEX),
        }
        if not self.by_position:
            return batch | {"attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0)}
        # Padding at position 0 is one token over and over, which is computed once. Ulysses needs positions that rise,
        # so there the padding continues the row's last sample, which cannot attend to what follows it.
        lengths = [row["lengths"] for row in rows]
        if self.multiple > 1:
            lengths = [[*each[:-1], width - sum(each[:-1])] for each in lengths]
        positions = padded([[at for length in each for at in range(length)] for each in lengths], 0)
        return batch | {"position_ids": positions, "use_cache": False}


class IsolationProbe(TrainerCallback):
    """Runs once the engine holds the model. A recurrent layer, or attention that ignores positions, fails it."""

    def __init__(self, trainer: TargetMeanTrainer, ids: list[int]) -> None:
        self.trainer, self.ids = trainer, ids

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        samples = torch.tensor(self.ids * 3 * PROBE_LENGTH, device=args.device)[: 3 * PROBE_LENGTH].view(3, -1)
        # An engine that shards the weights allows no backward pass but that of a training step.
        is_sharded = self.trainer.is_fsdp_enabled or any(map(is_gathered, self.trainer.model.parameters()))
        self.trainer.model_wrapped.eval()
        leaks = self.changes_logits(*samples) if is_sharded else self.passes_gradient(*samples[1:])
        self.trainer.model_wrapped.train()
        if leaks:
            raise InputError("with packing, this model lets a sample see the one before it. Remove `packing`.")

    def passes_gradient(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """However weak a leak is, its gradient is not zero, and that through a mask is."""
        shifts = []

        def shift(module: Any, inputs: Any, embedded: torch.Tensor) -> torch.Tensor:
            shifts.append(torch.zeros_like(embedded, requires_grad=True))
            return embedded + shifts[-1]

        with self.trainer.model.get_input_embeddings().register_forward_hook(shift), torch.enable_grad():
            logits = second_logits(self.trainer.model, first, second)
            (gradient,) = torch.autograd.grad(logits.square().sum(), shifts[0])
        return bool((gradient[0, :PROBE_LENGTH].abs() > 0).any())

    @torch.no_grad()
    def changes_logits(self, first: torch.Tensor, other: torch.Tensor, second: torch.Tensor) -> bool:
        other = first.flip(0) if other.equal(first) else other
        before, after = (second_logits(self.trainer.model_wrapped, each, second) for each in (first, other))
        has_experts = any("expert" in name for name, _ in self.trainer.model.named_parameters())
        return bool((before - after).abs().max() > has_experts * EXPERTS_ROUNDING * before.std())


def second_logits(model: Any, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Pack two samples of [tokens] each, and return the second's logits, [tokens, vocabulary]."""
    positions = torch.arange(len(first), device=first.device).repeat(1, 2)
    output = model(input_ids=torch.cat([first, second])[None], position_ids=positions, use_cache=False)
    return output.logits[0, len(first) :].float()
