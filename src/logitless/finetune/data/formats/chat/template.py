"""A tokenizer's chat template."""

from typing import Any

import jinja2

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError
from logitless.finetune.text_files import read_text


def set_chat_template(tokenizer: Any, config: Config) -> None:
    """Put the config's template, if it names one, on the tokenizer, with which it is saved."""
    if config.chat_template is None:
        return
    if "{{" in config.chat_template or "{%" in config.chat_template:
        raise InputError(f"{config.file}: chat_template names a file. Save the template as one, and give its path.")
    file = config.locate(config.chat_template)
    tokenizer.chat_template = read_text(file)
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}: not a valid Jinja template: {error.message}") from error
    except Exception:  # It compiles. What it makes of the real rows is reported with those.
        return
