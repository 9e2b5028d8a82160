"""One fine-tuning run. Everything that can be refused is refused before anything in the output folder is changed."""

import contextlib
import importlib
import math
import os
from pathlib import Path
from typing import Any

import torch
import transformers

import logitless
from logitless.compat.trainer import save_without_push, use_one_gpu
from logitless.finetune.after.record import record_run
from logitless.finetune.checks.packages import missing_for_task
from logitless.finetune.checks.run import Checked, check_config
from logitless.finetune.config import Config
from logitless.finetune.errors import InputError, as_input_errors, counted
from logitless.finetune.guard.callback import Guard
from logitless.finetune.guard.history import Limits
from logitless.finetune.guard.incident import GuardError
from logitless.finetune.model.carry_over import complete_weights, copy_other_files
from logitless.finetune.model.generation import stops_of
from logitless.finetune.model.load import load_model
from logitless.finetune.run.arguments import training_arguments
from logitless.finetune.run.completions import complete
from logitless.finetune.run.output import Output, writing
from logitless.finetune.run.progress import (
    Display,
    describe_model,
    describe_patch,
    describe_result,
    describe_stops,
    logged,
    plot_curves,
)
from logitless.finetune.run.resume import HISTORIES, Resumption, settings_of
from logitless.finetune.run.trainer import RunTrainer

# With these, training would crash or leave rows out, so --skip-check does not pass them.
UNSKIPPABLE = (
    "broken-row",
    "bad-rows",
    "no-data",
    "id-out-of-range",
    "label-out-of-range",
    "label-minus-one",
    "position-out-of-range",
    "deepspeed-too-old",
)


def train(config: Config, *, overwrite: bool = False, skip_check: bool = False) -> None:
    is_main_process = os.environ.get("RANK", "0") == "0"
    output, display = Output(config, overwrite), Display(is_main_process)
    advice = "" if config.memory_budget else ", or set `gradient_checkpointing: true` under training"
    with as_input_errors(f"Lower per_device_train_batch_size or max_length{advice}."):
        if message := missing_for_task(config):
            raise InputError(f"{config.file}: {message} In your clone of logitless, run: pip install '.[trl]'")
        if is_main_process:
            output.check()
        # The check comes before the processes join: one may tokenise for longer than the others would wait.
        checked = run_check(config, skip_check, display)
        # The arguments come before the model, since they tell ZeRO-3 to load it in shards.
        args = training_arguments(config)
        with output.held() if args.should_save else contextlib.nullcontext():
            trainer = run(config, checked, args, output, display)
        if args.push_to_hub:
            trainer.push_to_hub()
    leave_process_group()
    check_finite(trainer)


def wants_graphs(config: Config, args: Any) -> bool:
    """`auto` is for runs in which each GPU has the whole model and the whole optimizer."""
    if config.graphs != "auto":
        return config.graphs
    return config.unpad and args.device.type == "cuda" and not (args.deepspeed or args.fsdp or args.torch_compile)


def patched(model: Any, config: Config, args: Any) -> Any:
    """Patch `model` as the config asks, and return the report."""
    unpad, graphs = None if config.unpad else False, wants_graphs(config, args)
    return logitless.patch(model, precision=config.precision, unpad=unpad, graphs=graphs, memory=config.memory_budget)


def run(config: Config, checked: Checked, args: Any, output: Output, display: Display) -> RunTrainer:
    keep_to_one_gpu(args, display)
    transformers.set_seed(args.seed)  # LoRA's initial weights are random.
    model, new_stops = load_model(config, args, checked.tokenizer, checked.new_rows, checked.data.stop_tokens)
    display.say(describe_model(config, model, args))
    report = patched(model, config, args) if config.patch else None
    task = importlib.import_module(f"logitless.finetune.tasks.{config.task}")  # Each needs its own packages.
    trainer = task.build_trainer(config, model, checked.tokenizer, checked.data, args)
    check_engine(config, trainer)
    trainer.output, trainer.settings = output, settings_of(config, model, checked.data, args)
    trainer.display, display.speed, display.report = display, trainer.speed, report
    record_run(config, checked.tokenizer, checked.data, trainer.settings["model"])
    for callback in (display, *guards(config)):
        trainer.add_callback(callback)
    fit(trainer, starting_point(trainer, display), display)
    if output.has_model():
        check_finite(trainer)  # A diverged model must not replace it.
    save(trainer, checked, display)
    show_results(trainer, checked, display)
    display.say(
        *describe_patch(report), *describe_stops(config, checked.tokenizer, new_stops), *describe_result(trainer)
    )
    return trainer


def run_check(config: Config, skip: bool, display: Display) -> Checked:
    with display.console.status("Checking"):
        checked = check_config(config, read_rows=not skip, will_train=True)
    display.say(*checked.report.texts(with_samples=False))
    if errors := [error for error in checked.report.errors if not skip or error.code in UNSKIPPABLE]:
        # Missing weights are refused when the model loads, which is the last word on them.
        can_skip = not any(error.code in (*UNSKIPPABLE, "weights-not-loaded") for error in errors)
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


def guards(config: Config) -> list[Guard]:
    limits = Limits() if config.guard is True else config.guard
    return [Guard(**vars(limits))] if limits else []


def keep_to_one_gpu(args: Any, display: Display) -> None:
    """Alone with several GPUs, Trainer would use DataParallel, which multiplies the batch and copies the modules."""
    if args.n_gpu > 1:
        display.say(f"Using 1 of {args.n_gpu} GPUs. For all: torchrun --nproc-per-node gpu -m logitless train ...")
        use_one_gpu(args)


def check_engine(config: Config, trainer: RunTrainer) -> None:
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


def starting_point(trainer: RunTrainer, display: Display) -> Path | None:
    """Return the checkpoint to resume from, if there is one and this run continues it."""
    steps, args = trainer.check_settings(), trainer.args
    trainer.accelerator.wait_for_everyone()  # From here on the folder is locked, and all ranks see the same in it.
    checkpoint = trainer.output.checkpoint()
    # Calling `evaluate` before `train` instead would set DeepSpeed up for inference only.
    if "eval_on_start" not in trainer.config.training:
        args.eval_on_start = trainer.eval_dataset is not None and not checkpoint
    if checkpoint:
        resumption = Resumption(checkpoint, trainer.settings)
        display.say(*resumption.check(steps, args.ignore_data_skip), f"Resuming from {checkpoint}")
        trainer.add_callback(resumption)
        if not resumption.saved.get(HISTORIES) and not trainer.config.is_weighted:
            trainer.shuffler = None  # The run goes on in the order that it began in.
    elif trainer.output.resume:
        display.say("There is no checkpoint yet, so starting at step 0")
    trainer.settings[HISTORIES] = trainer.shuffler is not None
    return checkpoint


def fit(trainer: RunTrainer, checkpoint: Path | None, display: Display) -> None:
    with display.bars:
        try:
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        except ImportError as error:  # Engines import some of their packages only now.
            raise InputError(f"the training settings need a package that is missing: {error}") from error
        except GuardError as error:
            advice = (
                "`logitless check` finds the causes in the data and the model. "
                "If it finds none, start a new run with a lower learning_rate."
            )
            leave_process_group()
            raise InputError(
                f"the run diverged. {error}\n{advice}"
                if trainer.args.should_save
                else f"stopped by the guard at step {error.step}."
            ) from error
        except ValueError as error:
            if "DeepSpeed config" not in str(error):  # Trainer compares its schedule only once it has counted steps.
                raise
            raise InputError(f"{trainer.config.file}: {' '.join(str(error).split())}") from error
        is_evaluated = trainer.state.global_step in dict(logged(trainer.state.log_history, "eval_loss"))
        if trainer.eval_dataset is not None and (not is_evaluated or trainer.args.load_best_model_at_end):
            trainer.evaluate()


def save(trainer: RunTrainer, checked: Checked, display: Display) -> None:
    """Write the whole model aside, and only then put it in the earlier one's place."""
    config, output, state = trainer.config, trainer.output, trainer.state
    with writing(output.folder):
        if trainer.args.should_save:
            output.empty_staging()
        trainer.accelerator.wait_for_everyone()
        if trainer.is_fsdp_enabled:
            # With a sharded state dict, `save_model` writes nothing.
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        save_without_push(trainer, str(output.staging))
        trainer.accelerator.wait_for_everyone()
        if not trainer.args.should_save:
            return
        display.say(*copy_other_files(checked.source, output.staging))
        if config.lora is None:
            restore_dtype = config.dtype == "auto"
            display.say(*complete_weights(checked.source, output.staging, checked.unused_tensors, restore_dtype))
        state.best_model_checkpoint = state.best_model_checkpoint and Path(state.best_model_checkpoint).name
        state.save_to_json(str(output.staging / "trainer_state.json"))
        output.delete_old_checkpoints()
        display.say(*output.move_in(replace=True))


def show_results(trainer: RunTrainer, checked: Checked, display: Display) -> None:
    split, output = "eval" if trainer.eval_dataset is not None else "train", trainer.output
    step = 2 if checked.data.has_pairs else 1  # Only a pair's chosen answer is expected.
    for sample in checked.data.first_samples(split, step * trainer.config.completions)[::step]:
        display.say(*complete(trainer, sample, stops_of(trainer.pretrained)).lines())
    if trainer.args.should_save:
        with writing(plot := output.folder.resolve() / "curves.png"):
            has_plot = plot_curves(trainer.state.log_history, output.empty_staging() / plot.name)
            display.say(*output.move_in(replace=False))
        display.say(f"Loss and gradient norm: {plot}" if has_plot else "No plot, because matplotlib is not installed.")


def leave_process_group() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def check_finite(trainer: RunTrainer) -> None:
    """A script that goes by the exit status must not take a diverged model for a good one."""
    history = trainer.state.log_history
    for step, loss in logged(history, "loss")[-1:] + logged(history, "eval_loss")[-1:]:
        if not math.isfinite(loss):
            raise InputError(f"the loss is {loss} at step {step}: the run diverged. Try a lower learning_rate.")
