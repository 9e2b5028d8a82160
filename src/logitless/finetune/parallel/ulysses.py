"""Ulysses splits every sequence among the ranks of a group. DeepSpeed and accelerate do it; this fills the gaps."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from packaging.version import Version
from torch.nn.functional import pad

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError
from logitless.finetune.parallel.engines import launched_processes
from logitless.ops.checks import IGNORE_INDEX

FIRST_SOUND_TRAINER = "5.27"


def group_size(config: Config) -> int:
    return (config.sequence_parallel or launched_processes()) if config.engine == "ulysses" else 1


def parallelism(config: Config) -> Any:
    size, processes = group_size(config), launched_processes()
    if size < 2 or processes % size:
        raise InputError(
            f"{config.file}: Ulysses needs groups of at least 2 processes, but {processes} cannot be split into groups "
            f"of {max(size, 2)}. Launch with torchrun, or change sequence_parallel."
        )
    # The Trainer of 4.57 does not split the batches, and that of 5.17 scales DeepSpeed 0.20's gradients wrongly.
    if Version(transformers.__version__) < Version(FIRST_SOUND_TRAINER):
        raise InputError(
            f"{config.file}: Ulysses needs transformers {FIRST_SOUND_TRAINER} or later, not {transformers.__version__}."
        )
    try:
        from accelerate.utils import DeepSpeedSequenceParallelConfig, ParallelismConfig

        # Trainer splits only the training batches, so in evaluation each rank attends over whole samples of its own.
        handler = DeepSpeedSequenceParallelConfig(
            sp_seq_length_is_variable=True, sp_attn_implementation="sdpa", sp_disable_in_eval=True
        )
    except (ImportError, TypeError) as error:
        raise InputError(f"{config.file}: this accelerate cannot evaluate under Ulysses. Upgrade it.") from error
    return ParallelismConfig(
        sp_backend="deepspeed", sp_size=size, sp_handler=handler, dp_replicate_size=processes // size
    )


def check_heads(config: Config, model: Any) -> None:
    architecture, size = model.config.get_text_config(), group_size(config)
    heads = getattr(architecture, "num_attention_heads", size)
    key_heads = getattr(architecture, "num_key_value_heads", None) or heads
    if heads % size or (key_heads % size and size % key_heads):
        raise InputError(
            f"{config.file}: Ulysses cannot share {heads} attention heads and {key_heads} key-value heads among "
            f"{size} processes. Set sequence_parallel to a number that divides both."
        )


class Shards:
    """DeepSpeed's loader can neither take an epoch's number nor skip batches, and a resumed run needs both."""

    def __init__(self, loader: Any, adapt: Callable[[Any], Any], size: int, skip: int = 0) -> None:
        self.loader, self.adapt, self.size, self.skip = loader, adapt, size, skip
        self.dataset = loader.dataset

    def __len__(self) -> int:
        return len(self.loader) * self.size - self.skip

    def __iter__(self) -> Iterator[Any]:
        batches = map(equally_wide, self.loader) if dist.get_backend() == "gloo" else self.loader
        return itertools.islice(self.adapt(batches), self.skip, len(self.loader) * self.size)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def skipping(self, count: int) -> "Shards":
        return Shards(self.loader, self.adapt, self.size, count)


def equally_wide(batch: dict[str, Any]) -> dict[str, Any]:
    """The ranks exchange their batches, and gloo gathers only tensors of one size."""
    ids = batch["input_ids"]
    widest = torch.tensor(ids.shape[1], device=ids.device)
    dist.all_reduce(widest, dist.ReduceOp.MAX)
    fills = {"input_ids": 0, "position_ids": 0, "labels": IGNORE_INDEX}
    return batch | {key: pad(batch[key], (0, int(widest) - ids.shape[1]), value=fill) for key, fill in fills.items()}


def make_resumable(trainer: Any, size: int) -> None:
    adapt = trainer.accelerator.deepspeed_ulysses_dl_adapter
    trainer.accelerator.deepspeed_ulysses_dl_adapter = lambda loader, model: Shards(
        loader, lambda whole: adapt(whole, model), size
    )
    trainer.get_resumed_dataloader = Shards.skipping
