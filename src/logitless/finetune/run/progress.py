"""What a run shows: plain lines, a bar that follows Trainer, the lines that open and close it, and a plot."""

import importlib.util
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import transformers
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text
from transformers import TrainerCallback

from logitless.compat.deepspeed import full_shape
from logitless.finetune.config import Config
from logitless.finetune.errors import printable
from logitless.finetune.parallel import ulysses
from logitless.finetune.run.speed import Speed, clock

History = list[dict[str, Any]]
Item = TypeVar("Item")

LOGGED = {
    "loss": "loss {:.4f}",
    "rewards/accuracies": "chosen wins {:.0%}",
    "rewards/margins": "margin {:.3f}",
    "grad_norm": "gradient norm {:.3g}",
    "learning_rate": "learning rate {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "peak_memory_gib": "peak {:.1f} GiB",
}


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
        self.speed: Speed | None = None
        self.report: Any = None  # The patch's.
        self.lines_logged = 0

    def say(self, *lines: object) -> None:
        for line in lines:
            self.console.print(line if isinstance(line, Text) else printable(str(line)))

    def track(self, items: Sequence[Item], description: str) -> Iterator[Item]:
        """Show a bar for as long as `items` are being gone through."""
        task = self.bars.add_task(description, total=len(items))
        for item in items:
            yield item
            self.bars.advance(task)
        self.bars.remove_task(task)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.training = self.bars.add_task("Training", total=state.max_steps, completed=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.training is not None:
            self.bars.update(self.training, completed=state.global_step)
        # A run that is shorter than `logging_steps` would have nothing to plot.
        control.should_log |= args.logging_strategy != "no" and state.global_step >= state.max_steps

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
            parts = (form.format(logs[f"eval_{key}"]) for key, form in LOGGED.items() if f"eval_{key}" in logs)
            self.say(f"{step}  evaluation {'  '.join(parts)}")
        elif "loss" in logs:
            left = self.speed and self.speed.seconds_left(state)
            parts = (form.format(logs[key]) for key, form in LOGGED.items() if key in logs)
            self.say("  ".join([step, *parts, *([f"{clock(left)} left"] if left else [])]))
            self.lines_logged += 1  # The savings settle, so they follow the 1st, 2nd, 4th line and so on.
            is_due = self.lines_logged.bit_count() == 1 and state.global_step < state.max_steps
            if is_due and (savings := describe_savings(self.report)):
                self.say(f"  So far {savings}")


def describe_savings(report: Any) -> str:
    if report is None or not report.tokens_given:
        return ""
    calls = report.replayed_calls + sum(report.eager_calls.values())
    memory = report.memory
    skipped = 1 - report.tokens_computed / report.tokens_given
    parts = [f"unpadding skipped {skipped:.0%} of the batches' tokens"] if report.unpad else []
    parts += [f"graphs replayed {report.replayed_calls / calls:.0%} of the calls"] if calls else []
    if memory and memory.layers_run:
        parts.append(f"the memory plan recomputed {memory.layers_recomputed / memory.layers_run:.0%} of the layers")
    return ", ".join(parts)


def describe_model(config: Config, model: Any, args: Any) -> str:
    sizes = [(size_of(weight), weight.requires_grad) for weight in model.parameters()]
    total, trained = sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)
    mixed = ", bf16 autocast" if args.bf16 else ", fp16 autocast" if args.fp16 else ""
    processes = f", {args.world_size} processes" if args.world_size > 1 else ""
    engine, dtype = describe_engine(config, args), str(model.dtype).removeprefix("torch.")
    weights = f"4-bit and {dtype}" if getattr(model, "is_loaded_in_4bit", False) else dtype
    name = f"the adapter {config.adapter} on {config.model}" if config.adapter else config.model
    return (
        f"Model: {name}, training {trained:,} of {total:,} parameters, "
        f"{weights} weights{mixed}, on {args.device.type}{processes}{engine}"
    )


def size_of(weight: Any) -> int:
    """Under ZeRO-3 a parameter is empty between uses, and a 4-bit one holds two weights in a byte."""
    state = getattr(weight, "quant_state", None)
    return math.prod(full_shape(weight) if state is None else state.shape)


def describe_engine(config: Config, args: Any) -> str:
    if args.deepspeed:
        groups = f" with Ulysses in groups of {ulysses.group_size(config)}" if config.engine == "ulysses" else ""
        return f", ZeRO-{args.deepspeed['zero_optimization']['stage']}{groups}"
    return ", FSDP" if args.fsdp else ""


def describe_patch(report: Any) -> list[str]:
    if report is None:
        return ["Not patched (patch: false): the model built its logits."]
    if not report.fused_calls:
        return [str(report), "Warning: the fused head never ran, so this run built its logits."]
    return [str(report), *([f"In all, {savings}"] if (savings := describe_savings(report)) else [])]


def describe_stops(config: Config, tokenizer: Any, new_stops: list[int]) -> list[str]:
    if not new_stops:
        return []
    line = f"The saved generation config also stops at {' '.join(tokenizer.convert_ids_to_tokens(new_stops))}"
    how = ". peft does not read it, so load the adapter with generation_config=GenerationConfig.from_pretrained(folder)"
    return [line + how * (config.lora is not None)]


def describe_result(trainer: Any) -> list[str]:
    lines = trainer.speed.lines()
    if losses := logged(trainer.state.log_history, "eval_loss"):
        (first_step, first), (_, last) = losses[0], losses[-1]
        lines.append(f"Evaluation loss: {f'{first:.4f} before, ' if first_step == 0 else ''}{last:.4f} after")
    return [*lines, f"Saved to {Path(trainer.args.output_dir).resolve()}"]


def logged(history: History, key: str) -> list[tuple[int, float]]:
    return [(entry["step"], entry[key]) for entry in history if entry.get(key) is not None]


def plot_curves(history: History, file: Path) -> bool:
    """Return whether there is a plot, which takes matplotlib."""
    if importlib.util.find_spec("matplotlib") is None:
        return False
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 6), layout="constrained")
    losses, norms = figure.subplots(2, sharex=True)
    lines = (
        (losses, "loss", "training", ".-"),
        (losses, "eval_loss", "held out", "o--"),
        (norms, "grad_norm", "", ".-"),
    )
    for axes, key, label, style in lines:
        if points := logged(history, key):
            axes.plot(*zip(*points, strict=True), style, label=label)
    is_positive = any(0 < norm < float("inf") for _, norm in logged(history, "grad_norm"))
    losses.set(ylabel="Loss")
    norms.set(ylabel="Gradient norm, before clipping", xlabel="Step", yscale="log" if is_positive else "linear")
    norms.xaxis.set_major_locator(MaxNLocator(integer=True))
    if losses.lines:
        losses.legend()
    figure.savefig(file, dpi=120)
    return True
