"""One fine-tuning run. Everything that can be refused is refused before the output folder is touched."""

import functools
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PrinterCallback, ProgressCallback, Trainer

import logitless
from logitless.finetune.arguments import training_arguments
from logitless.finetune.config import Config
from logitless.finetune.data import Data, build_data, pad_batch
from logitless.finetune.display import Display
from logitless.finetune.errors import InputError
from logitless.finetune.model import check_fit, load_architecture, load_model, load_tokenizer, lora_config
from logitless.finetune.output import Overwrite, check_output, checkpoint_to_resume


def train(config: Config, *, overwrite: bool = False) -> None:
    # The arguments come before the model: they join the processes, and tell ZeRO-3 to load the model in shards.
    args = training_arguments(config)
    lora = lora_config(config)
    check_output(config, args, overwrite)
    checkpoint = checkpoint_to_resume(args)
    display = Display(is_main_process=args.process_index == 0)
    if not display.console.is_terminal or display.console.quiet:
        transformers.logging.disable_progress_bar()  # In a log file, every redraw would stay.
    architecture, tokenizer = load_architecture(config), load_tokenizer(config)
    with tempfile.TemporaryDirectory(prefix="logitless-", ignore_cleanup_errors=True) as scratch:
        with display.console.status("Reading the data"):
            seed = args.seed if args.data_seed is None else args.data_seed
            data = build_data(config, tokenizer, output_dir=Path(args.output_dir), scratch=Path(scratch), seed=seed)
        display.say(*data.lines())
        check_fit(config, architecture, data, tokenizer)
        settle_evaluation(config, args, data)

        transformers.set_seed(args.seed)  # LoRA's initial weights are random.
        model = load_model(config, args, lora)
        keep_to_one_gpu(args, display)
        display.say(describe_model(config, model, args))
        report = logitless.patch(model) if config.patch else None
        trainer = build_trainer(model, tokenizer, data, args, [display, Overwrite()] if overwrite else [display])
        check_engine(config, trainer)
        fit(trainer, checkpoint, display)
    save(trainer)
    display.say(*describe_patch(report), *describe_result(trainer))
    leave_process_group()
    check_finite(trainer)


def settle_evaluation(config: Config, args: Any, data: Data) -> None:
    if data.eval is not None:
        # Calling `evaluate` before `train` instead would set DeepSpeed up for inference only.
        args.eval_on_start = config.training.get("eval_on_start", True)
    elif args.eval_strategy != "no" or args.eval_on_start:
        raise InputError(
            f"{config.file}: training asks for evaluation, but there is no data for it. Set eval_data or eval_fraction."
        )


def keep_to_one_gpu(args: Any, display: Display) -> None:
    """Alone with several GPUs, Trainer would use DataParallel, which multiplies the batch and copies the modules."""
    if args.n_gpu > 1:
        display.say(f"Using 1 of {args.n_gpu} GPUs. For all: torchrun --nproc-per-node gpu -m logitless train ...")
        args._n_gpu = 1


def build_trainer(model: Any, tokenizer: Any, data: Data, args: Any, callbacks: list[Any]) -> Trainer:
    try:
        trainer = Trainer(
            model=model,
            args=args,
            train_dataset=data.train,
            eval_dataset=data.eval,
            data_collator=functools.partial(pad_batch, pad_id=tokenizer.pad_token_id or 0),
            processing_class=tokenizer,
            callbacks=callbacks,
        )
    except (ValueError, RuntimeError) as error:  # A logger that is not installed is a RuntimeError.
        raise InputError(f"Trainer cannot start with these training settings: {error}") from error
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    return trainer


def check_engine(config: Config, trainer: Trainer) -> None:
    """Where accelerate cannot start an engine, as with FSDP on a CPU, it goes on without it and says nothing."""
    running = trainer.accelerator.distributed_type
    for key, engine in (("deepspeed", "DEEPSPEED"), ("fsdp", "FSDP")):
        if config.training.get(key) and running != engine:
            raise InputError(
                f"{config.file}: training sets {key}, but accelerate did not start it on {trainer.args.device.type} "
                f"at world size {trainer.args.world_size}. Launch with torchrun on GPUs, or remove {key}."
            )


def fit(trainer: Trainer, checkpoint: str | None, display: Display) -> None:
    if checkpoint:
        display.say(f"Resuming from {checkpoint}")
    with display.bars:
        try:
            trainer.train(resume_from_checkpoint=checkpoint)
        except ImportError as error:  # Optimizers import their packages only now.
            raise InputError(f"the training settings need a package that is missing: {error}") from error
        is_evaluated = trainer.state.global_step in dict(logged(trainer, "eval_loss"))
        if trainer.eval_dataset is not None and (not is_evaluated or trainer.args.load_best_model_at_end):
            trainer.evaluate()


def save(trainer: Trainer) -> None:
    if trainer.is_fsdp_enabled:
        # With a sharded state dict, `save_model` writes nothing.
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model()
    trainer.save_state()


def logged(trainer: Trainer, key: str) -> list[tuple[int, float]]:
    return [(entry["step"], entry[key]) for entry in trainer.state.log_history if key in entry]


def describe_model(config: Config, model: Any, args: Any) -> str:
    # Under ZeRO-3 a parameter is empty between uses, and `ds_numel` holds its size.
    sizes = [(getattr(weight, "ds_numel", weight.numel()), weight.requires_grad) for weight in model.parameters()]
    total, trained = sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)
    mixed = ", bf16 autocast" if args.bf16 else ", fp16 autocast" if args.fp16 else ""
    processes = f", {args.world_size} processes" if args.world_size > 1 else ""
    return (
        f"Model: {config.model}, training {trained:,} of {total:,} parameters, "
        f"{str(model.dtype).removeprefix('torch.')} weights{mixed}, on {args.device.type}{processes}"
    )


def describe_patch(report: Any) -> list[str]:
    if report is None:
        return ["Not patched (patch: false): the model built its logits."]
    if not report.fused_calls:
        return [str(report), "Warning: the fused head never ran, so this run built its logits."]
    return [str(report)]


def describe_result(trainer: Trainer) -> list[str]:
    lines = []
    if losses := logged(trainer, "eval_loss"):
        (first_step, first), (_, last) = losses[0], losses[-1]
        lines.append(f"Evaluation loss: {f'{first:.4f} before, ' if first_step == 0 else ''}{last:.4f} after")
    return [*lines, f"Saved to {Path(trainer.args.output_dir).resolve()}"]


def leave_process_group() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def check_finite(trainer: Trainer) -> None:
    """A script that goes by the exit status must not take a diverged model for a good one."""
    for step, loss in logged(trainer, "loss")[-1:] + logged(trainer, "eval_loss")[-1:]:
        if not math.isfinite(loss):
            raise InputError(f"the loss is {loss} at step {step}: the run diverged. Try a lower learning_rate.")
