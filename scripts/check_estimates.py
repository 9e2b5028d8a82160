"""Compare the peaks that `logitless bench step` has measured with what `logitless check` estimates for the same jobs.

    python scripts/check_estimates.py docs/results/step.json docs/results/long-rows*.json

It takes the rows of `logitless` with no option but `memory=SIZE`, `cap` or `warmup`. It exits with 1 if an estimate is
more than 10% above its peak or 3% below it. No GPU is needed.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from logitless.bench.results import OURS, Row, load
from logitless.bench.step.batches import make_batches
from logitless.bench.step.jobs import JOBS, SHORT_NAMES, Job
from logitless.finetune.checks.memory import MemoryEstimate, check_memory
from logitless.finetune.config import Config, config_from
from logitless.finetune.data.samples import Sample
from logitless.finetune.data.store import Stored, writing
from logitless.finetune.findings import Findings
from logitless.finetune.model.lora import with_empty_lora
from logitless.hf.backbone.memory.budget import MIB

LOWEST, HIGHEST = 0.97, 1.1
CONTENDER = re.compile(rf"{OURS}(?::memory=(?P<budget>\d[^:]*)|:(?:cap|warmup)=[^:]+)*")


def has_pairs(job: Job) -> bool:
    return job.group == 2


def config_of(job: Job, budget: str | None) -> Config:
    """The benchmark has bf16 weights, autocast only under LoRA, fused AdamW and no graphs."""
    training = {"per_device_train_batch_size": len(job.batches[0]) // (1 + has_pairs(job)), "bf16": job.lora}
    training |= {} if budget else {"gradient_checkpointing": job.checkpointing}
    written: dict[str, Any] = {"model": "unused", "data": "unused", "dtype": "bfloat16", "graphs": False}
    written |= {"task": "dpo" if has_pairs(job) else "sft", "memory": budget or False, "max_length": job.length}
    if job.lora:
        written |= {"lora": job.lora_options, "quantize": "nf4" if job.nf4 else None}
    return config_from(written | {"training": training | {"use_cpu": True}}, Path("job.yaml"))


def write_samples(job: Job, folder: Path) -> None:
    """Store the rows of all the job's batches as `check` stores a data set."""
    with writing(folder / "train.arrow") as writer, writing(folder / "eval.arrow"):
        for lengths, batch in zip(job.batches, make_batches(job, torch.device("cpu"), flatten=False), strict=True):
            rows = zip(batch["input_ids"].int().numpy(), batch["labels"].int().numpy(), lengths, strict=True)
            samples = [Stored(Sample(ids[:length], labels[:length]), job.title, 0) for ids, labels, length in rows]
            for at in range(0, len(samples), step := 1 + has_pairs(job)):
                writer.add(samples[at : at + step])


def estimate(job: Job, config: Config, card: int | None = None) -> MemoryEstimate:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**job.config))
    with tempfile.TemporaryDirectory() as folder:
        write_samples(job, Path(folder))
        found, lines = check_memory(
            config, config.training, with_empty_lora(model, config), Path(folder), card, Findings()
        )
    if found is None:
        raise SystemExit(f"{job.title}: {lines[0]}")
    return found


def measured(files: list[Path]) -> Iterator[tuple[str, str | None, Row]]:
    """Yield each row that has a peak, with its job's name and its budget."""
    for result in (result for file in files for result in load(file).results if result.case == "step"):
        for row in result.rows:
            if (match := CONTENDER.fullmatch(row.contender)) and row.peak_mib and not row.problem:
                yield SHORT_NAMES.get(result.shape, result.shape), match["budget"], row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="written by `logitless bench step --json`")
    try:
        rows = list(measured(parser.parse_args().files))
    except ValueError as error:
        parser.error(str(error))
    if not rows:
        parser.error(f"these files have no measured step of {OURS}")
    print("| Job | Budget | Tokens | Estimate, MiB | Peak, MiB | Ratio |\n|---|---|--:|--:|--:|--:|")
    ratios = []
    for name, budget, row in rows:
        assert row.peak_mib is not None
        # A card that is named, and larger than any budget, leaves this machine's host memory out of the plan.
        found = estimate(JOBS[name], config_of(JOBS[name], budget), card=2**50)
        ratios.append(found.peak / MIB / row.peak_mib)
        sizes = f"{found.tokens:,} | {found.peak / MIB:,.0f} | {row.peak_mib:,.0f}"
        print(f"| `{name}` | {budget or ''} | {sizes} | {ratios[-1]:.3f} |")
    return 0 if all(LOWEST <= each <= HIGHEST for each in ratios) else 1


if __name__ == "__main__":
    raise SystemExit(main())
