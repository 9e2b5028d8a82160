"""The guard, as a callback for any of transformers' Trainers."""

import math
import os
from typing import Any

from transformers import TrainerCallback

from logitless.finetune.guard.batches import Recorder
from logitless.finetune.guard.clipping import watch_clipping, watching
from logitless.finetune.guard.gradients import Gradients, Meter
from logitless.finetune.guard.history import History, Limits
from logitless.finetune.guard.incident import incident

# A dynamic loss scale reaches 1 sooner. This is for a fixed one.
MOST_SKIPS_IN_A_ROW = 50
STATE_KEY = "logitless.Guard"


class Guard(TrainerCallback):
    """Raises `GuardError` on every rank before an update with a non-finite loss or gradient, or in an explosion.

    A gradient norm is high if it is above `factor` times the median of the healthy steps before it, or above `ceiling`.
    `patience` high norms within three times as many steps are an explosion. Until then the steps are taken as usual,
    but a checkpoint that is due on one waits for the next healthy step.
    """

    def __init__(
        self, *, factor: float = Limits.factor, ceiling: float = Limits.ceiling, patience: int = Limits.patience
    ) -> None:
        self.limits = Limits(factor, ceiling, patience)
        self.run: Run | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_train_end(args, state, control)  # A run that raised has not been told of its end.
        self.run = Run(self.limits, args, state, kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.run is not None:
            self.run.detach()
        self.run = None

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.run is not None and self.run.meter.deepspeed is None:
            self.run.inspect()  # If nothing has clipped the gradients, this is the first sight of them.

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.run is not None:
            self.run.hold_back_checkpoint(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_step_end(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.run is not None:
            self.run.note_checkpoint()


class Run:
    """What the guard knows of one call of `train`."""

    def __init__(self, limits: Limits, args: Any, state: Any, objects: dict[str, Any]) -> None:
        self.args, self.state = args, state
        self.dataset = getattr(objects.get("train_dataloader"), "dataset", None)
        self.tokenizer = objects.get("processing_class")
        # TRL's trainers for preferences and rewards have a beta. Trainer saves this part of its state, and restores it.
        kept = state.stateful_callbacks.setdefault(STATE_KEY, {"opening": []}) if hasattr(args, "beta") else {}
        self.history = History(limits, kept.get("opening"))
        self.meter = Meter(objects["model"], objects["optimizer"], args.device)
        self.recorder = Recorder(objects["model"])
        self.inspected_step, self.skips, self.owes_checkpoint = state.global_step, 0, False
        self.checkpoint: str | None = None
        self.note_checkpoint()  # The one that this run resumes from.
        if self.meter.deepspeed is None:
            watch_clipping(self)
        else:
            self.deepspeed_step = self.meter.deepspeed.step
            self.meter.deepspeed.step = self.step_deepspeed

    def detach(self) -> None:
        self.recorder.remove()
        watching.discard(self)
        if self.meter.deepspeed is not None:
            self.meter.deepspeed.step = self.deepspeed_step

    def before_clipping(self, parameters: list[Any]) -> None:
        mine = next(iter(self.meter.parameters.values()), None)
        if any(each is mine for each in parameters):
            self.inspect()

    def step_deepspeed(self, *args: Any, **kwargs: Any) -> Any:
        self.inspect()
        return self.deepspeed_step(*args, **kwargs)

    def inspect(self) -> None:
        step = self.state.global_step + 1
        if step == self.inspected_step:
            return
        self.inspected_step = step
        gradients = self.meter.measure(self.recorder.losses)
        if reason := self.verdict(step, gradients):
            self.detach()
            suspects = self.recorder.suspects()
            raise incident(reason, step, gradients, suspects, self.dataset, self.tokenizer, self.checkpoint)
        self.recorder.clear()

    def verdict(self, step: int, gradients: Gradients) -> str | None:
        if not gradients.loss_is_finite:
            return "the loss is not finite"
        if math.isfinite(gradients.norm):
            self.skips = 0
            self.history.add(step, gradients.norm)
            return self.history.explosion()
        scale = self.meter.loss_scale()
        if scale is None:
            return "the gradient is not finite"
        # fp16 finds its loss scale by overflowing, skipping the step and halving the scale.
        self.skips += 1
        if scale > 1 and self.skips < MOST_SKIPS_IN_A_ROW:
            return None
        return f"the gradient is still not finite at a loss scale of {scale:g}, after {self.skips - 1} skipped steps"

    def hold_back_checkpoint(self, control: Any) -> None:
        """A save may delete an older checkpoint, which must not be the last good one."""
        is_due = control.should_save or self.owes_checkpoint
        self.owes_checkpoint = is_due and self.history.last_was_high
        control.should_save = is_due and not self.owes_checkpoint

    def note_checkpoint(self) -> None:
        folder = os.path.join(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        self.checkpoint = folder if os.path.isdir(folder) else self.checkpoint
