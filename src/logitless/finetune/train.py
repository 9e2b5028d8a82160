"""One fine-tuning run. Everything that can be refused is refused before the output folder is touched."""

import math
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

import logitless
from logitless.finetune.checks.run import Checked, check_config
from logitless.finetune.config import Config
from logitless.finetune.data.store import read_blocks
from logitless.finetune.errors import InputError, counted
from logitless.finetune.guard.callback import Guard
from logitless.finetune.guard.history import Limits
from logitless.finetune.guard.incident import GuardError
from logitless.finetune.model.load import load_model
from logitless.finetune.model.stop_tokens import add_stops, stops_of, taught_stops
from logitless.finetune.parallel import ulysses
from logitless.finetune.run.arguments import checked_training, training_arguments
from logitless.finetune.run.checkpoints import SealingTrainer, check_identity
from logitless.finetune.run.completions import complete, write_completions
from logitless.finetune.run.curves import logged, plot_curves
from logitless.finetune.run.display import Display
from logitless.finetune.run.output import Claim, check_output, checkpoint_to_resume, release, save_model
from logitless.finetune.run.summary import describe_model, describe_patch, describe_result
from logitless.finetune.tasks.isolation import IsolationProbe
from logitless.finetune.tasks.sft import Collator

# With these, training would crash or leave rows out, so --skip-check does not pass them.
UNSKIPPABLE = (
    "broken-row",
    "no-data",
    "id-out-of-range",
    "label-out-of-range",
    "label-minus-one",
    "position-out-of-range",
)


def train(config: Config, *, overwrite: bool = False, skip_check: bool = False) -> None:
    resume = checked_training(config).get("resume_from_checkpoint")
    check_output(config, resume, overwrite)
    checkpoint = checkpoint_to_resume(config.output_dir, resume)
    display = Display(is_main_process=os.environ.get("RANK", "0") == "0")
    # The check comes before the processes join: one may tokenise for longer than the others would wait in a collective.
    checked = run_check(config, skip_check, display)
    # The arguments come before the model, since they tell ZeRO-3 to load it in shards.
    args = training_arguments(config)
    # Calling `evaluate` before `train` instead would set DeepSpeed up for inference only.
    args.eval_on_start = config.training.get("eval_on_start", bool(checked.data.totals["eval"].rows) and not checkpoint)
    keep_to_one_gpu(args, display)
    if checkpoint and not args.ignore_data_skip:
        check_identity(checkpoint, identity(checked, args))

    transformers.set_seed(args.seed)  # LoRA's initial weights are random.
    model = load_model(config, args, checked.tokenizer, checked.new_rows)
    labels = (block["labels"].flatten().to_numpy() for block in read_blocks(checked.data.folder / "train.arrow"))
    add_stops(model, taught_stops(labels, checked.end_tokens, checked.tokenizer))
    display.say(describe_model(config, model, args))
    report = logitless.patch(model, precision=config.precision) if config.patch else None
    trainer = build_trainer(config, model, checked, args, [display, Claim(overwrite), LogEnds(), *guards(config)])
    if resume:
        display.say(
            f"Resuming from {checkpoint}" if checkpoint else "There is no checkpoint yet, so starting at step 0"
        )
    fit(trainer, checkpoint, display)
    save_model(trainer)
    show_results(config, trainer, checked, display)
    release(args)
    display.say(*describe_patch(report), *describe_result(trainer))
    leave_process_group()
    check_finite(trainer)


def run_check(config: Config, skip: bool, display: Display) -> Checked:
    with display.console.status("Checking"):
        checked = check_config(config, read_rows=not skip)
    display.say(*checked.report.texts(with_samples=False))
    if errors := [error for error in checked.report.errors if not skip or error.code in UNSKIPPABLE]:
        can_skip = not any(error.code in UNSKIPPABLE for error in errors)
        raise InputError(
            f"nothing was trained, because the check found {counted(len(errors), 'error')}"
            f"{' (--skip-check trains all the same)' if can_skip else ''}. "
            f"The first: {errors[0].place}: {errors[0].message}"
        )
    if skip:
        display.say(
            "--skip-check: going on whatever the check found"
            + ("" if config.repair_tokens else ", without reading the embeddings")
        )
    return checked


def identity(checked: Checked, args: Any) -> dict[str, Any]:
    return {
        "checksum of the samples": checked.data.totals["train"].checksum,
        "batch size": args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size,
        "seed": args.seed if args.data_seed is None else args.data_seed,
    }


def guards(config: Config) -> list[Guard]:
    limits = Limits() if config.guard is True else config.guard
    return [Guard(**vars(limits))] if limits else []


class LogEnds(TrainerCallback):
    """A run that is shorter than `logging_steps` would have nothing to plot."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_log |= args.logging_strategy != "no" and state.global_step >= state.max_steps


def keep_to_one_gpu(args: Any, display: Display) -> None:
    """Alone with several GPUs, Trainer would use DataParallel, which multiplies the batch and copies the modules."""
    if args.n_gpu > 1:
        display.say(f"Using 1 of {args.n_gpu} GPUs. For all: torchrun --nproc-per-node gpu -m logitless train ...")
        args._n_gpu = 1


def build_trainer(config: Config, model: Any, checked: Checked, args: Any, callbacks: list[Any]) -> Trainer:
    group = ulysses.group_size(config)
    ulysses.check_heads(config, model)
    collator = Collator(checked.tokenizer.pad_token_id or 0, config.packing or group > 1, group)
    try:
        trainer = SealingTrainer(
            identity=identity(checked, args),
            model=model,
            args=args,
            train_dataset=checked.data.dataset("train"),
            eval_dataset=checked.data.dataset("eval"),
            data_collator=collator,
            processing_class=checked.tokenizer,
            callbacks=callbacks,
        )
    except (ValueError, RuntimeError) as error:  # A logger that is not installed is a RuntimeError.
        raise InputError(f"Trainer cannot start with these training settings: {error}") from error
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    check_engine(config, trainer)
    if config.packing:
        trainer.add_callback(IsolationProbe(trainer, list(checked.data.uses["input"])[:64]))
    if group > 1:
        ulysses.make_resumable(trainer, group)
    return trainer


def check_engine(config: Config, trainer: Trainer) -> None:
    """Where accelerate cannot start an engine, it goes on without it and says nothing."""
    running = trainer.accelerator.distributed_type
    if running == "FSDP" and trainer.args.device.type == "cpu" and not trainer.accelerator.is_fsdp2:
        raise InputError(f"{config.file}: FSDP1 crashes when it saves on a CPU. Set `version: 2` in fsdp_config.")
    for key, engine in (("deepspeed", "DEEPSPEED"), ("fsdp", "FSDP")):
        if getattr(trainer.args, key) and running != engine:
            raise InputError(
                f"{config.file}: the run asks for {key}, but accelerate did not start it on {trainer.args.device.type} "
                f"at world size {trainer.args.world_size}. Launch with torchrun and without use_cpu, or remove {key}."
            )


def fit(trainer: Trainer, checkpoint: Path | None, display: Display) -> None:
    with display.bars:
        try:
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        except ImportError as error:  # Optimizers import their packages only now.
            raise InputError(f"the training settings need a package that is missing: {error}") from error
        except GuardError as error:
            advice = (
                "`logitless check` finds the causes in the data and the model. If it finds none, lower learning_rate."
            )
            leave_process_group()
            raise InputError(
                f"the run diverged. {error}\n{advice}"
                if trainer.args.should_save
                else f"stopped by the guard at step {error.step}."
            ) from error
        is_evaluated = trainer.state.global_step in dict(logged(trainer.state.log_history, "eval_loss"))
        if trainer.eval_dataset is not None and (not is_evaluated or trainer.args.load_best_model_at_end):
            trainer.evaluate()


def show_results(config: Config, trainer: Trainer, checked: Checked, display: Display) -> None:
    samples = checked.data.first_samples("eval" if trainer.eval_dataset is not None else "train", config.completions)
    completions = [complete(trainer, each, stops_of(trainer.model)) for each in samples]
    display.say(*(line for each in completions for line in each.lines()))
    if trainer.args.should_save:
        if completions:
            write_completions(completions, config.output_dir / "completions.json")
        display.say(plot_curves(trainer.state.log_history, config.output_dir.resolve() / "curves.png"))


def leave_process_group() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def check_finite(trainer: Trainer) -> None:
    """A script that goes by the exit status must not take a diverged model for a good one."""
    for step, loss in (
        logged(trainer.state.log_history, "loss")[-1:] + logged(trainer.state.log_history, "eval_loss")[-1:]
    ):
        if not math.isfinite(loss):
            raise InputError(f"the loss is {loss} at step {step}: the run diverged. Try a lower learning_rate.")
