"""Pad rows into a batch.

transformers' collators need a pad token, and giving the tokenizer one would change the saved tokenizer.
"""

import dataclasses
from typing import Any

import torch

from logitless.finetune.data.samples import IGNORE


@dataclasses.dataclass(frozen=True)
class Collator:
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
            "labels": padded([row["labels"] for row in rows], IGNORE),
        }
        if not self.by_position:
            return batch | {"attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0)}
        # The padding continues the row's last sample, which cannot attend to what follows it.
        lengths = [[*row["lengths"][:-1], width - sum(row["lengths"][:-1])] for row in rows]
        positions = torch.stack([torch.cat([torch.arange(length) for length in each]) for each in lengths])
        return batch | {"position_ids": positions, "use_cache": False}
