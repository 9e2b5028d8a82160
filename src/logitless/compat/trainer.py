"""The private parts of transformers' Trainer that fine-tuning and the guard need."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import RandomSampler
from transformers import Trainer

from logitless.compat.wrapping import rebound, wrap_once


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


@contextlib.contextmanager
def before_restoring(trainer: Trainer, before: Callable[[], None]) -> Iterator[None]:
    """Have `trainer` call `before` ahead of loading a checkpoint's weights, by when a sharding engine has started."""

    def preceded(load: Callable[..., Any]) -> Callable[..., Any]:
        def load_after(*arguments: Any, **options: Any) -> Any:
            before()
            return load(*arguments, **options)

        return load_after

    loaders = (trainer, "_load_from_checkpoint"), (sys.modules[Trainer.__module__], "deepspeed_load_checkpoint")
    with contextlib.ExitStack() as stack:
        for holder, name in (each for each in loaders if hasattr(*each)):
            stack.enter_context(rebound(holder, name, preceded(getattr(holder, name))))
        yield


def save_without_push(trainer: Trainer, folder: str) -> None:
    is_known = "_internal_call" in inspect.signature(Trainer.save_model).parameters
    trainer.save_model(folder, **({"_internal_call": True} if is_known else {}))


def use_one_gpu(args: Any) -> None:
    args._n_gpu = 1


def call_before_clipping(before: Callable[[Any], None]) -> None:
    """Have every Trainer call `before(model)` ahead of its clipping, in the versions that have a method for it."""
    if hasattr(Trainer, "_clip_grad_norm"):
        wrap_once(Trainer, "_clip_grad_norm", functools.partial(_clipping_after, before))


def _clipping_after(before: Callable[[Any], None], original: Callable[..., Any]) -> Callable[..., Any]:
    def clip(self: Trainer, model: Any, *arguments: Any, **options: Any) -> Any:
        before(model)
        return original(self, model, *arguments, **options)

    return clip
