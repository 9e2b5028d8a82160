"""The Trainer of every task: it seals its checkpoints, ends where the run ends, and names a setting that it refuses."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback

from logitless.compat.trainer import CheckpointingTrainer
from logitless.finetune.config import Config
from logitless.finetune.errors import InputError
from logitless.finetune.model.generation import without_generation_config, write_generation_config
from logitless.finetune.run.checkpoints import rotate, seal, unseal
from logitless.finetune.run.file_names import is_model_file
from logitless.finetune.run.output import Output, writing
from logitless.finetune.run.progress import Display
from logitless.finetune.run.speed import Speed

OPTIMIZER_KEYS = ("optim", "adam_", "learning_rate", "weight_decay")
SCHEDULE_KEYS = ("lr_scheduler_", "warmup_")
LOADER_KEYS = ("dataloader_", "train_sampling_", "length_column_")


class MissingPackageError(InputError):
    """The config may be right for another machine."""


def without_adapter(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class RunTrainer(CheckpointingTrainer):
    output: Output
    display: Display
    settings: dict[str, Any]  # What its checkpoints record of the run.

    def __init__(self, config: Config, model: Any, **arguments: Any) -> None:
        self.config = config
        self.pretrained = without_adapter(model)
        # Trainer switches the cache off in the model's config, which would then be saved so.
        self.use_cache = getattr(getattr(model, "config", None), "use_cache", None)
        try:
            super().__init__(model=model, **arguments)
        except (ValueError, RuntimeError, ImportError) as error:  # A logger that is not installed is a RuntimeError.
            raise InputError(f"Trainer cannot start with these training settings: {error}") from error
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.speed = Speed(self.accelerator)
        self.add_callback(self.speed)

    @contextlib.contextmanager
    def building(self, what: str, keys: tuple[str, ...]) -> Iterator[None]:
        """Turn a library's refusal into a line that names the settings which begin with one of `keys`."""
        try:
            yield
        except (ValueError, TypeError, KeyError, AssertionError, ArithmeticError, ImportError) as error:
            given = ", ".join(f"{key}: {value}" for key, value in self.config.training.items() if key.startswith(keys))
            kind = MissingPackageError if isinstance(error, ImportError) else InputError
            reason = " ".join(str(error).split())
            raise kind(f"{self.config.file}: training: cannot build the {what} from {{{given}}}: {reason}") from error

    def create_optimizer(self, *arguments: Any, **options: Any) -> Any:
        with self.building("optimizer", OPTIMIZER_KEYS):
            return super().create_optimizer(*arguments, **options)

    def create_scheduler(self, num_training_steps: int, *arguments: Any, **options: Any) -> Any:
        with self.building("schedule", SCHEDULE_KEYS):
            scheduler = super().create_scheduler(num_training_steps, *arguments, **options)
            for factor in getattr(scheduler, "lr_lambdas", ()):
                factor(num_training_steps - 1)  # Some read their settings only after the warm-up.
            return scheduler

    def check_settings(self) -> int:
        """Refuse what Trainer would fail at only later, and return the number of steps."""
        args, where = self.args, f"{self.config.file}: training"
        if args.metric_for_best_model not in (None, "loss", "eval_loss"):
            raise InputError(
                f"{where}: metric_for_best_model is {args.metric_for_best_model!r}, but a run compares only 'loss'."
            )
        if args.gradient_checkpointing and not getattr(self.model, "supports_gradient_checkpointing", True):
            raise InputError(f"{where}: this model does not support gradient_checkpointing. Remove it.")
        steps, _ = self.count_steps()
        if args.should_save:
            self.try_saving()
        return steps

    def count_steps(self) -> tuple[int, int]:
        """Return the number of steps in the run, and in an epoch."""
        args, where = self.args, f"{self.config.file}: training"
        with self.building("data loader", LOADER_KEYS):
            batches = len(self.get_train_dataloader())
        if not batches:
            raise InputError(
                f"{where}: dataloader_drop_last leaves no batch, since there are {len(self.train_dataset)} rows and "
                f"a batch takes {args.per_device_train_batch_size * args.world_size}. "
                "Remove it, or lower per_device_train_batch_size."
            )
        in_an_epoch = math.ceil(batches * self.turns_of_a_batch() / args.gradient_accumulation_steps)
        return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * in_an_epoch), in_an_epoch

    def try_saving(self) -> None:
        """Save all but the weights, so that a run is not lost at its end to what was wrong at its start."""
        with tempfile.TemporaryDirectory() as folder, writing(f"the model's config or tokenizer to {folder}"):
            self.processing_class.save_pretrained(folder)
            if self.config.lora is None:
                with self.as_saved():
                    self.pretrained.save_pretrained(folder, state_dict={})

    def turns_of_a_batch(self) -> int:
        """Under Ulysses, the ranks of a group take each other's batches in turn."""
        return getattr(getattr(self.accelerator, "parallelism_config", None), "sp_size", 1)

    def get_batch_samples(self, *arguments: Any, **options: Any) -> tuple[list[Any], Any]:
        # Trainer looks for the end only after a step, so it would take one more from the last checkpoint.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return [], None
        self.speed.start_step()
        batches, count = super().get_batch_samples(*arguments, **options)
        self.speed.count(batches)
        return batches, count

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        logs |= self.speed.measure() if "loss" in logs or "train_loss" in logs else {}
        super().log(logs, *arguments, **options)

    def next_checkpoint(self) -> Path:
        return Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")

    @contextlib.contextmanager
    def checkpointing(self) -> Iterator[None]:
        args, others = self.args, set()
        folder = self.next_checkpoint()
        limit, args.save_total_limit = args.save_total_limit, None
        with writing(folder):
            if args.should_save:
                self.output.delete_old_checkpoints()
                others = unseal(folder)  # A run that went back to an earlier checkpoint writes the later ones again.
            self.accelerator.wait_for_everyone()
            try:
                yield
            finally:
                args.save_total_limit = limit
            self.accelerator.wait_for_everyone()
            if args.should_save:
                seal(folder, self.settings, others)
                rotate(folder, limit, self.state.best_model_checkpoint)
                if args.push_to_hub:  # Trainer copies what it pushes to the top of the folder.
                    self.output.record([*self.output.written(), *filter(is_model_file, self.output.entries())])

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        if output_dir is None:
            return  # `push_to_hub` would save over the finished model.
        with self.as_saved():
            super().save_model(output_dir, *arguments, **options)
        if self.args.should_save and Path(output_dir).is_dir():
            # For an adapter too, since its base may not stop where the adapter has learnt to.
            write_generation_config(self.pretrained.generation_config, Path(output_dir))
            Path(output_dir, "training_args.bin").unlink(missing_ok=True)  # A pickle with this machine's paths.
            if Path(self.pretrained.name_or_path).is_absolute():
                Path(output_dir, "README.md").unlink(missing_ok=True)  # peft's blank model card, with that path.

    @contextlib.contextmanager
    def as_saved(self) -> Iterator[None]:
        """Give the model the settings that it is to be saved with, in place of those of training."""
        settings = vars(self.pretrained.config)
        in_training = {"use_cache": settings.pop("use_cache")} if "use_cache" in settings else {}
        settings |= {} if self.use_cache is None else {"use_cache": self.use_cache}
        try:
            with without_generation_config(self.pretrained):
                yield
        finally:
            settings |= in_training
