"""What a run shows: plain lines, a bar that follows Trainer, the lines that open and close it, and a plot."""

import importlib.util
from pathlib import Path
from typing import Any

import transformers
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text
from transformers import TrainerCallback

from logitless.finetune.config import Config
from logitless.finetune.errors import printable
from logitless.finetune.parallel import ulysses

History = list[dict[str, Any]]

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
            self.say(f"{step}  evaluation loss {logs['eval_loss']:.4f}")
        elif "loss" in logs:
            self.say("  ".join([step, *(form.format(logs[key]) for key, form in LOGGED.items() if key in logs)]))


def describe_model(config: Config, model: Any, args: Any) -> str:
    sizes = [(size_of(weight), weight.requires_grad) for weight in model.parameters()]
    total, trained = sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)
    mixed = ", bf16 autocast" if args.bf16 else ", fp16 autocast" if args.fp16 else ""
    processes = f", {args.world_size} processes" if args.world_size > 1 else ""
    engine, dtype = describe_engine(config, args), str(model.dtype).removeprefix("torch.")
    weights = f"4-bit and {dtype}" if getattr(model, "is_loaded_in_4bit", False) else dtype
    return (
        f"Model: {config.model}, training {trained:,} of {total:,} parameters, "
        f"{weights} weights{mixed}, on {args.device.type}{processes}{engine}"
    )


def size_of(weight: Any) -> int:
    """Under ZeRO-3 a parameter is empty between uses, and a 4-bit one holds two weights in a byte."""
    state = getattr(weight, "quant_state", None)
    return getattr(weight, "ds_numel", weight.numel()) if state is None else state.shape.numel()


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
    return [str(report)]


def describe_stops(config: Config, tokenizer: Any, new_stops: list[int]) -> list[str]:
    if not new_stops:
        return []
    line = f"The saved generation config also stops at {' '.join(tokenizer.convert_ids_to_tokens(new_stops))}"
    how = ". peft does not read it, so load the adapter with generation_config=GenerationConfig.from_pretrained(folder)"
    return [line + how * (config.lora is not None)]


def describe_result(trainer: Any) -> list[str]:
    lines = []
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
