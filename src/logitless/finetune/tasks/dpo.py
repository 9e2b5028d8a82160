"""Direct preference optimisation, through TRL's trainer.

The reference is the model as the run starts. It scores the run's pairs once, before the first step, so there is never a
second model or adapter, and nothing that training could move. Checkpoints keep the scores.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainingArguments
from trl import DPOConfig

from logitless.compat.dpo import ScoredDpoTrainer
from logitless.compat.trainer import before_restoring
from logitless.compat.wrapping import rebound
from logitless.finetune.config import Config
from logitless.finetune.data.build import Data
from logitless.finetune.errors import InputError
from logitless.finetune.guard.incident import PAIR_NUMBER
from logitless.finetune.run.file_names import REFERENCE_SCORES
from logitless.finetune.run.trainer import RunTrainer
from logitless.finetune.tasks.sft import Collator, sampler_for
from logitless.ops.checks import IGNORE_INDEX


def build_trainer(config: Config, model: Any, tokenizer: Any, data: Data, args: Any) -> "DpoTrainer":
    add_options(args, config)
    rates = disable_functional_dropout(model) if config.dpo.disable_dropout else {}
    trainer = DpoTrainer(
        config,
        model,
        args=args,
        train_dataset=numbered(data.dataset("train")),
        eval_dataset=numbered(data.dataset("eval")),
        data_collator=PairCollator(tokenizer.pad_token_id or 0),
        processing_class=tokenizer,
    )
    trainer.reference, trainer.dropout_rates = Reference(trainer, data), rates
    trainer.add_callback(trainer.reference)
    trainer.shuffler = sampler_for(trainer, data, [1] * data.totals["train"].rows)
    return trainer


def add_options(args: Any, config: Config) -> None:
    """Give `args` the fields that a DPOConfig adds. A real one would also change Trainer's defaults."""
    trainers = {field.name for field in dataclasses.fields(TrainingArguments)}
    defaults = {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(DPOConfig)
        if field.name not in trainers
    }
    vars(args).update(defaults | dataclasses.asdict(config.dpo), loss_type=config.dpo.losses, max_length=None)


def disable_functional_dropout(model: Any) -> dict[str, float]:
    """Zero the rates that modules and the config hold as numbers, which TRL leaves. Return those of the config."""

    def zeroed(holder: Any) -> dict[str, float]:
        rates = {name: rate for name, rate in vars(holder).items() if "dropout" in name and type(rate) is float}
        vars(holder).update(dict.fromkeys(rates, 0.0))
        return rates

    for module in model.modules():
        zeroed(module)
    return zeroed(model.config.get_text_config())


def numbered(rows: Any) -> Any:
    return rows if rows is None else rows.add_column(PAIR_NUMBER, np.arange(len(rows)))


@dataclasses.dataclass(frozen=True)
class PairCollator:
    """Lays out stored pairs as TRL does: all chosen samples, and then all rejected ones."""

    pad_id: int

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        sides = [(row, slice(row["lengths"][0])) for row in rows]
        sides += [(row, slice(row["lengths"][0], None)) for row in rows]
        batch = Collator(self.pad_id)([{key: row[key][part] for key in ("input_ids", "labels")} for row, part in sides])
        batch["completion_mask"] = batch.pop("labels").ne(IGNORE_INDEX).long()
        return batch | {PAIR_NUMBER: torch.tensor([row[PAIR_NUMBER] for row in rows])}


def in_rounds(rows: list[int], size: int, ranks: int) -> list[list[list[int]]]:
    """Share `rows` out as [round, rank, row], with batches of one size in a round, since TRL gathers their rewards.

    The last rows, too few to go round, are taken by every rank. So a round's mean over the ranks is that over its rows.
    """
    even = len(rows) - len(rows) % ranks
    parts = [rows[at : min(at + size * ranks, even)] for at in range(0, even, size * ranks)]
    shared = [[rows[at : at + size]] * ranks for at in range(even, len(rows), size)]
    return [[part[rank::ranks] for rank in range(ranks)] for part in parts] + shared


class DpoTrainer(RunTrainer, ScoredDpoTrainer):
    reference: "Reference"
    dropout_rates: dict[str, float]  # That the model's config is to be saved with.

    def train(self, resume_from_checkpoint: str | None = None) -> Any:
        if resume_from_checkpoint:
            self.reference.restore(Path(resume_from_checkpoint))
        with before_restoring(self, self.reference.score):
            return super().train(resume_from_checkpoint)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        scores = self.reference.scores["train" if self.model.training else "eval"][inputs[PAIR_NUMBER].cpu()]
        chosen, rejected = scores.to(inputs["input_ids"].device).unbind(1)
        batch = {key: value for key, value in inputs.items() if key != PAIR_NUMBER}
        batch |= {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
        return super().compute_loss(model, batch, *arguments, **options)

    @contextlib.contextmanager
    def checkpointing(self) -> Iterator[None]:
        with super().checkpointing():
            yield
            if self.args.should_save:
                self.reference.save(self.next_checkpoint())

    @contextlib.contextmanager
    def as_saved(self) -> Iterator[None]:
        with super().as_saved(), contextlib.ExitStack() as stack:
            for name, rate in self.dropout_rates.items():
                stack.enter_context(rebound(self.pretrained.config.get_text_config(), name, rate))
            yield

    def rounds(self, rows: list[int]) -> list[list[list[int]]]:
        return in_rounds(rows, self.args.eval_batch_size, self.args.world_size)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """accelerate would fill the ranks' last batches with repeats, which a mean within the batch then counts."""
        batches = [each[self.args.process_index] for each in self.rounds(list(range(len(self.eval_dataset))))]
        return DataLoader(self.eval_dataset, batch_sampler=batches, collate_fn=self.data_collator)

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        loss, *rest = super().prediction_step(*arguments, **options)
        self.evaluated.append(loss.float())
        return loss, *rest

    def evaluation_loop(self, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        self.evaluated: list[torch.Tensor] = []
        output = super().evaluation_loop(*arguments, metric_key_prefix=metric_key_prefix, **options)
        sizes = [len({*itertools.chain(*each)}) for each in self.rounds(list(range(len(self.eval_dataset))))]
        losses = self.accelerator.gather(torch.stack(self.evaluated)[None]).cpu().double().mean(0)
        output.metrics[f"{metric_key_prefix}_loss"] = float(np.average(losses.numpy(), weights=sizes))
        self.weigh_evaluation(sizes)
        return output


class Reference(TrainerCallback):
    """The starting weights' log-probs of each pair's two answers, as [rows, 2] for each split. NaN until scored."""

    def __init__(self, trainer: DpoTrainer, data: Data) -> None:
        self.trainer, self.is_scored = trainer, False
        self.scores = {split: torch.full((totals.rows, 2), torch.nan) for split, totals in data.totals.items()}
        self.keys = {split: f"{split} {totals.rows} {totals.checksum}" for split, totals in data.totals.items()}

    def save(self, checkpoint: Path) -> None:
        save_file({key: self.scores[split] for split, key in self.keys.items()}, checkpoint / REFERENCE_SCORES)

    def restore(self, checkpoint: Path) -> None:
        """Take the scores of each split that has not changed."""
        saved = load_file(file) if (file := checkpoint / REFERENCE_SCORES).is_file() else {}
        self.scores |= {split: saved[key] for split, key in self.keys.items() if key in saved}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step and not self.is_scored:
            raise InputError("this transformers loaded the checkpoint before the reference could score. Use 5.27.")
        self.score()

    def score(self) -> None:
        """Score what the run needs and lacks. The model must still have its starting weights."""
        if self.is_scored:
            return
        trainer, self.is_scored = self.trainer, True
        trainer.model_wrapped.eval()
        for split, rows, wanted in (
            ("train", trainer.train_dataset, self.rows_trained()),
            ("eval", trainer.eval_dataset, np.ones(len(self.scores["eval"]), bool)),
        ):
            lacking = np.flatnonzero(wanted & self.scores[split][:, 0].isnan().numpy()).tolist()
            for batches in trainer.display.track(trainer.rounds(lacking), f"Scoring the reference ({split})"):
                own = self.log_probs(trainer.data_collator([rows[at] for at in batches[trainer.args.process_index]]))
                self.scores[split][list(itertools.chain(*batches))] = trainer.accelerator.gather(own).float().cpu()
        trainer.model_wrapped.train()
        for module in trainer.model_wrapped.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # After a forward alone the root stays gathered, and a checkpoint would not load.

    def rows_trained(self) -> np.ndarray:
        """Mark the rows that the run will come to, as [rows]: a short run on much data need not wait for the rest."""
        trainer, args = self.trainer, self.trainer.args
        is_shuffled = trainer.shuffler is not None and trainer.config.has_random_order
        if not is_shuffled or args.ignore_data_skip or args.auto_find_batch_size:
            return np.ones(len(self.scores["train"]), bool)
        taken, (steps, in_an_epoch) = np.zeros(len(self.scores["train"]), bool), trainer.count_steps()
        in_a_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        for epoch in itertools.takewhile(lambda _: not taken.all(), range(math.ceil(steps / in_an_epoch))):
            count = (steps - epoch * in_an_epoch) * in_a_step
            taken[list(itertools.islice(trainer.shuffler.order(epoch), count))] = True
        return taken

    @torch.no_grad()
    def log_probs(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return [pairs, 2]. TRL's method for this would switch the adapter off, and restart checkpointing."""
        trainer, keys = self.trainer, ("input_ids", "attention_mask", "completion_mask")
        ids, attended, is_scored = (batch[key].to(trainer.args.device) for key in keys)
        inputs = {"input_ids": ids, "attention_mask": attended, "labels": ids.masked_fill(is_scored == 0, IGNORE_INDEX)}
        with trainer.accelerator.autocast():
            log_probs = trainer.model_wrapped(**inputs, use_cache=False, fused_lm_head=True).log_probs
        if (alpha := trainer.config.dpo.ld_alpha) is not None:
            # It weighs what one answer has beyond the other's length.
            counts = is_scored[:, 1:].cumsum(1)
            shorter = counts[:, -1].view(2, -1).amin(0).repeat(2)
            log_probs = torch.where(counts > shorter[:, None], alpha, 1.0) * log_probs
        return log_probs.sum(1).view(2, -1).T.contiguous()
