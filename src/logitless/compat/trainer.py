"""The private parts of transformers' Trainer that fine-tuning and the guard need."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.utils.data import RandomSampler
from transformers import Trainer


class CheckpointingTrainer(Trainer):
    """Runs code around the writing of a checkpoint. Trainer's callbacks come only after older ones are deleted."""

    shuffler: Any = None
    """A sampler to use where Trainer would shuffle the rows at random."""

    def _get_train_sampler(self, *arguments: Any, **options: Any) -> Any:
        stock = super()._get_train_sampler(*arguments, **options)
        return self.shuffler if self.shuffler is not None and isinstance(stock, RandomSampler) else stock

    def checkpointing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        with self.checkpointing():
            super()._save_checkpoint(*arguments, **options)


def save_without_push(trainer: Trainer, folder: str) -> None:
    is_known = "_internal_call" in inspect.signature(Trainer.save_model).parameters
    trainer.save_model(folder, **({"_internal_call": True} if is_known else {}))


def use_one_gpu(args: Any) -> None:
    args._n_gpu = 1


def call_before_clipping(before: Callable[[Any], None]) -> None:
    """Have every Trainer call `before(model)` ahead of its clipping, in the versions that have a method for it."""
    original = getattr(Trainer, "_clip_grad_norm", None)
    if original is None or getattr(original, "wrapped_by_logitless", False):
        return

    @functools.wraps(original)
    def clip(self: Trainer, model: Any, *arguments: Any, **options: Any) -> Any:
        before(model)
        return original(self, model, *arguments, **options)

    vars(clip)["wrapped_by_logitless"] = True
    Trainer._clip_grad_norm = clip
