"""What a run notes of itself, so that its model is later prompted and evaluated as it was trained.

The note is a key of tokenizer_config.json, and so goes wherever the tokenizer does: into checkpoints, a merged model
and the hub. It has no path and no text of the data.
"""

import dataclasses
import json
from typing import Any

from logitless.finetune.config import Config
from logitless.finetune.data.build import Data
from logitless.finetune.data.formats.chat.messages import as_json
from logitless.finetune.model.earlier_adapter import RECORD_KEY

RECORDED = ("task", "max_length", "fim", "columns", "loss_on", "chat_template_kwargs", "special_tokens")


@dataclasses.dataclass(frozen=True)
class Record:
    """It is empty for a model that no run wrote, or that an earlier release did."""

    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # As in a config.
    formats: list[str] = dataclasses.field(default_factory=list)  # Of the samples.
    base: str | None = None  # The fingerprint of an adapter's base.
    quantize: str | None = None  # How that was loaded.

    @classmethod
    def of(cls, tokenizer: Any) -> "Record":
        stored = tokenizer.init_kwargs.get(RECORD_KEY) or {}
        return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls) if field.name in stored})

    def attach(self, tokenizer: Any) -> None:
        tokenizer.init_kwargs[RECORD_KEY] = json.loads(as_json(dataclasses.asdict(self)))


def record_run(config: Config, tokenizer: Any, data: Data, fingerprint: str) -> None:
    """`fingerprint` is that of the model which the run starts from."""
    written = dataclasses.asdict(config)
    settings = {key: written[key] for key in RECORDED} | {"training": {"data_seed": config.data_seed}}
    formats = sorted({kind.partition(":")[0] for kind in data.examples})
    Record(settings, formats, None if config.lora is None else fingerprint, config.quantize).attach(tokenizer)
