"""Build on a CPU what `train` would build, around a model with no weights.

`train` meets the same errors as it builds its own, before its first step.
"""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.integrations import get_reporting_integration_callbacks

from logitless.finetune.checks.packages import warn_of_missing
from logitless.finetune.config import Config
from logitless.finetune.data.build import Data
from logitless.finetune.errors import InputError
from logitless.finetune.findings import Findings
from logitless.finetune.run.arguments import cpu_arguments
from logitless.finetune.run.output import Output
from logitless.finetune.run.trainer import MissingPackageError, without_adapter
from logitless.finetune.tasks.sft import build_trainer


def rehearse(config: Config, model: Any, tokenizer: Any, data: Data, findings: Findings) -> None:
    """Raise `InputError` for what would stop the run anywhere, and warn of what would stop it on this machine."""
    try:
        Output(config, overwrite=False).check()
    except InputError as error:
        fix = "`train` would stop here, unless it is told how to go on."
        findings.warn("output-in-use", config.place, str(error), fix)
    with tempfile.TemporaryDirectory() as folder:
        # A logger or the hub must not hear of a rehearsal.
        args = cpu_arguments(config, output_dir=folder, push_to_hub=False)
        loggers, args.report_to = args.report_to, []
        with missing_packages(config, findings):
            check_loggers(config, loggers)
        if not data.totals["train"].rows or (config.eval_data and not data.totals["eval"].rows):
            return  # The findings say why.
        # Trainer would move the model to its device, which takes weights.
        stub = torch.nn.Linear(1, 1)
        stub.config = model.config
        alone = dataclasses.replace(config, engine="auto", packing=False)
        trainer = build_trainer(alone, stub, tokenizer, data, args)
        trainer.model, trainer.pretrained = model, without_adapter(model)
        steps = trainer.check_settings()
        with missing_packages(config, findings):
            trainer.create_optimizer()
        trainer.optimizer = trainer.optimizer or torch.optim.SGD(model.parameters(), args.learning_rate)
        trainer.create_scheduler(steps)


def check_loggers(config: Config, names: list[str]) -> None:
    try:
        for logger in get_reporting_integration_callbacks(names):
            logger()
    except ValueError as error:
        raise InputError(f"{config.file}: training: report_to: {error}") from error
    except (RuntimeError, ImportError) as error:
        raise MissingPackageError(f"{config.file}: training: report_to is {names}: {error}") from error


@contextmanager
def missing_packages(config: Config, findings: Findings) -> Iterator[None]:
    try:
        yield
    except MissingPackageError as error:
        warn_of_missing(str(error).removeprefix(f"{config.file}: "), config, findings)
