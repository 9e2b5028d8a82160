"""A job's batches of random tokens: padded on the right, or flattened into one row."""

from typing import Any

import torch
from transformers import DataCollatorWithFlattening

from logitless.bench.step.jobs import Job

Batch = dict[str, Any]
IGNORE_INDEX = -100


def make_batches(job: Job, device: torch.device, flatten: bool) -> list[Batch]:
    """Return the model's keyword arguments for each step of a pass. The tokens are the same on every call."""
    rng, batches = torch.Generator().manual_seed(0), []
    for lengths in job.batches:
        batch = _padded(job, lengths, rng)
        batch = _flattened(batch, lengths) if flatten else batch
        batches.append({key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()})
    return batches


def _padded(job: Job, lengths: tuple[int, ...], rng: torch.Generator) -> Batch:
    ids = torch.randint(job.config["vocab_size"], (len(lengths), max(lengths)), generator=rng)
    ids[:, : job.prompt] = ids[:: job.group, : job.prompt].repeat_interleave(job.group, 0)
    positions = torch.arange(max(lengths))
    mask = positions < torch.tensor(lengths)[:, None]
    batch = {"input_ids": ids, "labels": ids.where(mask & (positions >= job.prompt), IGNORE_INDEX)}
    return batch | {"attention_mask": mask.long()} if job.padded else batch


def _flattened(batch: Batch, lengths: tuple[int, ...]) -> Batch:
    rows = [
        {key: batch[key][row, :length].tolist() for key in ("input_ids", "labels")}
        for row, length in enumerate(lengths)
    ]
    return DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)
