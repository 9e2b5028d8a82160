"""Make every loss the mean over targets, however they are split among batches and ranks.

Trainer takes the mean over batches in evaluation, under Ulysses, and for a model that does not use its count of
targets. Here the model always takes the mean of its own batch, which is then weighted by the batch's targets.
"""

from typing import Any

import torch
from torch.utils.data import ConcatDataset

from logitless.finetune.run.trainer import RunTrainer
from logitless.ops.checks import IGNORE_INDEX

WEIGHT = "loss_weight"


def count_targets(batch: dict[str, Any]) -> torch.Tensor:
    """Ulysses shifts the labels before it splits a sequence."""
    return (batch["shift_labels"] if "shift_labels" in batch else batch["labels"][:, 1:]).ne(IGNORE_INDEX).sum()


class TargetMeanTrainer(RunTrainer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Context parallelism splits a batch after it has been counted, so there the model needs Trainer's count.
        self.is_weighing = not getattr(getattr(self.accelerator, "parallelism_config", None), "cp_enabled", False)
        if self.is_weighing:
            self.model_accepts_loss_kwargs = False
        self.evaluated: list[torch.Tensor] = []  # For each batch, the sum of its losses and the number of its targets.

    def get_batch_samples(self, *arguments: Any, **options: Any) -> tuple[list[Any], Any]:
        batches, count = super().get_batch_samples(*arguments, **options)
        if not batches or not self.is_weighing:
            return batches, count
        own = torch.stack([count_targets(batch) for batch in batches]).to(self.args.device)
        counts = self.accelerator.gather(own[None]).float()  # [ranks, batches]
        size = self.turns_of_a_batch()
        groups = counts.view(-1, size, len(batches)).sum(1)  # The ranks of a group share each batch.
        mine = groups[self.args.process_index // size]
        # Trainer divides by the number of batches, and the engine by that of the groups.
        weights = mine / (groups if self.args.average_tokens_across_devices else mine).mean()
        return [{**batch, WEIGHT: weight} for batch, weight in zip(batches, weights, strict=True)], None

    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        weight = inputs.pop(WEIGHT, None)
        result = super().compute_loss(model, inputs, *arguments, **options)
        return result if weight is None else result * weight

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Fill the last batch with rows that have no target, or it would be dropped, or filled with repeats."""
        rows, args = self.eval_dataset if eval_dataset is None else eval_dataset, self.args
        if args.world_size > 1 or args.dataloader_drop_last:
            filler = {"input_ids": rows[0]["input_ids"][:2], "labels": [IGNORE_INDEX] * 2, "lengths": [2]}
            fillers: Any = [filler] * (-len(rows) % (args.eval_batch_size * args.world_size))
            rows = ConcatDataset([rows, fillers])
        return super().get_eval_dataloader(rows)

    def prediction_step(self, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        count = count_targets(inputs)
        loss, *rest = super().prediction_step(model, inputs, *arguments, **options)
        count = count.to(loss.device)
        self.evaluated.append(torch.stack([torch.where(count > 0, loss.float() * count, 0.0), count.float()]))
        return loss, *rest

    def evaluation_loop(self, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        self.evaluated = []
        output = super().evaluation_loop(*arguments, metric_key_prefix=metric_key_prefix, **options)
        if self.is_weighing:
            total, count = self.accelerator.gather(torch.stack(self.evaluated)).cpu().double().sum(0)
            output.metrics[f"{metric_key_prefix}_loss"] = float(total / count)
        return output
