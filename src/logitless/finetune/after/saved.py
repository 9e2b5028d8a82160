"""Open a run's result: a whole model, or an adapter with its base. Whatever would load only in part is refused."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from transformers import AutoTokenizer

from logitless.compat.loading import optional_file
from logitless.finetune.after.record import RECORDED, Record
from logitless.finetune.config import HUB_NAME, Config, config_from, may_be_on_hub
from logitless.finetune.data.formats.chat.template import end_tokens, inner_tokens, set_chat_template
from logitless.finetune.data.formats.vocabulary import Vocabulary
from logitless.finetune.errors import InputError, brief, suggestion
from logitless.finetune.model.adapter import ADAPTER_ERRORS, attached, loading_adapter
from logitless.finetune.model.generation import add_stops, generation_config_of
from logitless.finetune.model.load import load_whole
from logitless.finetune.model.pretrained import Pretrained
from logitless.finetune.model.quantize import quantization_options
from logitless.finetune.model.weights import fingerprint
from logitless.finetune.overrides import overridden
from logitless.finetune.run.checkpoints import latest_checkpoint

SETTABLE = (*RECORDED, "chat_template", "folder", "hub", "skip_bad_rows")
# It stands for a config's file: messages open with it, and paths are relative to the working directory.
COMMAND_LINE = Path("the command line")


@dataclasses.dataclass(frozen=True)
class Loading:
    """The options that the commands share."""

    model: str
    base: str | None = None
    dtype: str = "auto"
    unquantized: bool = False
    trust_remote_code: bool = False


class Named(Pretrained):
    """A model that the command line names."""

    def refusal(self, error: object) -> InputError:
        return InputError(str(super().refusal(error)).replace("`trust_remote_code: true`", "--trust-remote-code"))

    def has(self, name: str) -> bool:
        try:
            return optional_file(self.location, name, self.revision) is not None
        except (OSError, ValueError) as error:
            raise self.refusal(error) from error


def located(name: str, what: str, loading: Loading, is_hub_name: bool) -> Named:
    folder = os.path.abspath(os.path.expanduser(name))
    if os.path.isdir(folder):
        return Named(folder, f"cannot load {what} {folder}", loading.trust_remote_code)
    if not is_hub_name:
        raise InputError(f"{what} {folder} is not a folder.")
    description = f"cannot load {what} {brief(name)} from the hub (and {folder} is not a folder)"
    return Named(name, description, loading.trust_remote_code)


class Saved:
    """Opening it loads no model. `base` has the weights, and is `source` unless that is an adapter."""

    def __init__(self, loading: Loading, assignments: Sequence[str] = (), data: str = "none") -> None:
        self.loading, self.source = loading, located(loading.model, "the run", loading, may_be_on_hub(loading.model))
        self.adapter = self.read_adapter()
        self.base = self.find_base() if self.adapter else self.source
        has_tokenizer = self.source.has("tokenizer_config.json") or self.source.has("tokenizer.json")
        self.tokenizer = (self.source if has_tokenizer else self.base).load(AutoTokenizer)
        self.record = Record.of(self.tokenizer)
        self.quantize = self.record.quantize if self.adapter and not loading.unquantized else None
        if self.adapter and self.record.base and not loading.base and fingerprint(self.base) != self.record.base:
            raise InputError(
                f"{self.base.location} has changed since the adapter was trained on it: its weights or its config "
                "differ. Name the right model with --base, or this one to use it all the same."
            )
        self.config = self.configured(assignments, data)
        set_chat_template(self.tokenizer, self.config)
        self.vocabulary = Vocabulary(self.tokenizer, self.config.fim.family, self.config.fim.level == "repo")

    def read_adapter(self) -> Any:
        source = self.source
        if source.has("adapter_config.json"):
            try:
                return PeftConfig.from_pretrained(source.location)
            except ADAPTER_ERRORS as error:
                raise source.refusal(f"its adapter_config.json is not valid: {error}") from error
        if not source.has("config.json"):
            checkpoint = source.is_local and latest_checkpoint(Path(source.location))
            advice = f" Its run has not finished. To use its last checkpoint, name {checkpoint}." if checkpoint else ""
            raise InputError(f"{source.location} holds no model and no adapter.{advice}")
        if self.loading.base:
            raise InputError(f"--base is for an adapter, and {source.location} is a whole model.")
        return None

    def find_base(self) -> Named:
        name = self.loading.base or self.adapter.base_model_name_or_path
        advice = "Name the model that the adapter was trained on with --base."
        if not name:
            raise InputError(f"the adapter names no base. {advice}")
        try:
            base = located(name, "the base", self.loading, "/" not in name or bool(HUB_NAME.fullmatch(name)))
        except InputError as error:
            raise InputError(f"{error} {advice}") from error
        is_own = name == self.adapter.base_model_name_or_path
        return dataclasses.replace(base, revision=self.adapter.revision) if is_own else base

    def configured(self, assignments: Sequence[str], data: str) -> Config:
        """Return the run's settings for making samples, as far as it recorded them, after `assignments`."""
        for assignment in assignments:
            if (key := assignment.partition("=")[0].partition(".")[0].strip().lower()) not in SETTABLE:
                known = ", ".join(SETTABLE)
                raise InputError(f"--set {brief(assignment)}: the keys here are {known}.{suggestion(key, SETTABLE)}")
        written = overridden(self.record.settings, assignments)
        training = written.get("training", {}) | {"output_dir": self.source.location}
        own = {"model": self.base.location, "data": data, "trust_remote_code": self.loading.trust_remote_code}
        # Here the task only says how to read a row that could be either kind, so it rules out no other setting.
        task = config_from(own | {"task": written.get("task", "sft")}, COMMAND_LINE).task
        config = config_from(written | own | {"training": training, "task": "sft"}, COMMAND_LINE)
        return dataclasses.replace(config, task=task, takes_any_format=True)

    def describe(self) -> str:
        base = f"{self.base.location} in {self.quantize}" if self.quantize else self.base.location
        return f"the adapter {self.source.location} on {base}" if self.adapter else self.source.location

    def load(self) -> Any:
        """Return the model with its adapter, ready for inference on the accelerator if there is one."""
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")
        # Most CPUs are slow in 16 bits, and training on one is in fp32 too.
        dtype = "float32" if self.loading.dtype == "auto" and device == torch.device("cpu") else self.loading.dtype
        model, _ = self.load_base(dtype, device)
        return self.with_adapter(model) if self.adapter else model

    def load_base(self, dtype: str, device: Any) -> tuple[Any, list[str]]:
        """Return the model, with the run's stop tokens and no adapter, and the stored tensors that it has left out."""
        chosen = None if dtype == "auto" else getattr(torch, dtype)
        options = {"dtype": chosen or dtype, "device_map": {"": device}}
        options |= quantization_options(self.base, self.quantize, chosen)
        model, left_out = load_whole(self.base, options)
        if self.adapter and self.source.has("generation_config.json"):
            model.generation_config = generation_config_of(self.source)
        add_stops(model, self.unsaved_stops())
        return model.eval(), left_out

    def unsaved_stops(self) -> list[int]:
        """A run that recorded itself has saved its stop tokens. For another, they are those of its tokenizer."""
        if self.record.formats and self.config.chat_template is None:
            return []
        return sorted(each for each in end_tokens(self.vocabulary) - inner_tokens(self.vocabulary) if each is not None)

    def with_adapter(self, base: Any) -> Any:
        with loading_adapter(f"cannot load {self.describe()}"):
            return attached(base, self.adapter, self.source.location, len(self.tokenizer))
