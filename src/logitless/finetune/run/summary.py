"""The lines that open and close a run."""

from pathlib import Path
from typing import Any

from logitless.finetune.config import Config
from logitless.finetune.parallel import ulysses
from logitless.finetune.run.curves import logged


def describe_model(config: Config, model: Any, args: Any) -> str:
    # Under ZeRO-3 a parameter is empty between uses, and `ds_numel` holds its size.
    sizes = [(getattr(weight, "ds_numel", weight.numel()), weight.requires_grad) for weight in model.parameters()]
    total, trained = sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)
    mixed = ", bf16 autocast" if args.bf16 else ", fp16 autocast" if args.fp16 else ""
    processes = f", {args.world_size} processes" if args.world_size > 1 else ""
    engine = describe_engine(config, args)
    return (
        f"Model: {config.model}, training {trained:,} of {total:,} parameters, "
        f"{str(model.dtype).removeprefix('torch.')} weights{mixed}, on {args.device.type}{processes}{engine}"
    )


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


def describe_result(trainer: Any) -> list[str]:
    lines = []
    if losses := logged(trainer.state.log_history, "eval_loss"):
        (first_step, first), (_, last) = losses[0], losses[-1]
        lines.append(f"Evaluation loss: {f'{first:.4f} before, ' if first_step == 0 else ''}{last:.4f} after")
    return [*lines, f"Saved to {Path(trainer.args.output_dir).resolve()}"]
