"""What a run prints: plain lines, and a progress bar that follows Trainer."""

from typing import Any

import transformers
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text
from transformers import TrainerCallback

from logitless.finetune.errors import printable

LOGGED = {"loss": "loss {:.4f}", "grad_norm": "gradient norm {:.3g}", "learning_rate": "learning rate {:.2e}"}


class Display(TrainerCallback):
    def __init__(self, is_main_process: bool) -> None:
        self.console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=not is_main_process)
        if not self.console.is_terminal or not is_main_process:
            transformers.logging.disable_progress_bar()  # In a log file, every redraw would stay.
        self.bars = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self.console,
            disable=not is_main_process,
        )
        self.training: TaskID | None = None
        self.evaluating: TaskID | None = None

    def say(self, *lines: object) -> None:
        for line in lines:
            self.console.print(line if isinstance(line, Text) else printable(str(line)))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.training = self.bars.add_task("Training", total=state.max_steps, completed=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.training is not None:
            self.bars.update(self.training, completed=state.global_step)

    def on_prediction_step(self, args: Any, state: Any, control: Any, eval_dataloader: Any, **kwargs: Any) -> None:
        if self.evaluating is None:
            self.evaluating = self.bars.add_task("Evaluating", total=len(eval_dataloader))
        self.bars.advance(self.evaluating)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.evaluating is not None:
            self.bars.remove_task(self.evaluating)
            self.evaluating = None

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        step = f"step {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}"
        if "eval_loss" in logs:
            self.say(f"{step}  evaluation loss {logs['eval_loss']:.4f}")
        elif "loss" in logs:
            self.say("  ".join([step, *(form.format(logs[key]) for key, form in LOGGED.items() if key in logs)]))
