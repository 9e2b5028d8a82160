"""Load a part of a model from a folder or the hub. Its own code runs only if the config says so."""

import dataclasses
import os
import pickle
from typing import Any

from safetensors import SafetensorError
from transformers.utils import cached_file

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError, brief


@dataclasses.dataclass(frozen=True)
class Pretrained:
    location: str  # A folder's absolute path, or a hub name.
    description: str  # For messages.
    trust_remote_code: bool = False
    revision: str | None = None

    @property
    def is_local(self) -> bool:
        return os.path.isdir(self.location)

    def load(self, auto_class: Any, **options: Any) -> Any:
        options |= {"revision": self.revision} if self.revision else {}
        try:
            return auto_class.from_pretrained(self.location, trust_remote_code=self.trust_remote_code, **options)
        except (OSError, ValueError, ImportError, SafetensorError, RuntimeError) as error:
            raise self.refusal(error) from error
        except (KeyError, EOFError, pickle.UnpicklingError) as error:  # Their own text says little, or nothing.
            raise self.refusal(f"one of its files may be damaged ({error!r}).") from error

    def file(self, name: str) -> str:
        """Return the path of one of its files, which from the hub is downloaded."""
        return cached_file(self.location, name, revision=self.revision)

    def refusal(self, error: object) -> InputError:
        needs_code = "trust_remote_code" in str(error) and not self.trust_remote_code
        reason = "it needs code from its repository, which is never run without `trust_remote_code: true`."
        may_be_adapter = "`model_type`" in str(error) and not self.is_local
        advice = " If it is an adapter, download it and name its folder." * may_be_adapter
        return InputError(f"{self.description}: {reason if needs_code else error}{advice}")


def pretrained(config: Config, key: str) -> Pretrained:
    name = getattr(config, key)
    folder = os.path.abspath(config.locate(name))
    is_local = os.path.isdir(folder)
    if not is_local and (name.startswith((".", "/", "~")) or name.count("/") > 1 or os.path.exists(name)):
        raise InputError(f"{config.file}: {key} is {brief(name)}, but {folder} is not a folder.")
    if key == "model" and os.path.isfile(os.path.join(folder, "adapter_config.json")):
        raise InputError(f"{config.file}: the adapter's base, {brief(name)}, is an adapter too. Merge that one first.")
    source = f"from {folder}" if is_local else f"from the hub (and {folder} is not a folder)"
    description = f"{config.file}: cannot load {key} {brief(name)} {source}"
    revision = config.revision if name == config.model else None
    return Pretrained(folder if is_local else name, description, config.trust_remote_code, revision)
