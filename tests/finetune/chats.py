"""Chats, and tokenizers with the templates that TRL ships, for tests."""

import functools
import importlib.util
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from logitless.finetune.checks.report import Preview
from logitless.finetune.config import config_from
from logitless.finetune.data.documents import Document
from logitless.finetune.data.formats.pairs import PairEncoder
from logitless.finetune.data.formats.vocabulary import Vocabulary
from logitless.finetune.findings import Findings, Place

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CONTROL = re.compile(
    r"<[|\uff5c][\w\u2581:]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|</?assistant>"
)
# Whole tokens, but not special ones, as in the real tokenizers.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOOL = {
    "name": "temp",
    "description": "The temperature",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Where"}},
        "required": [],
    },
}
TOOLS = [{"type": "function", "function": TOOL}]


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *arguments, **others):
    """An answer, with a call for each of the `arguments`."""
    calls = [
        {"type": "function", "id": f"call{number:05}", "function": {"name": "temp", "arguments": each}}
        for number, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, **({"tool_calls": calls} if calls else {}), **others}


def result(content, number=0):
    return {"role": "tool", "name": "temp", "tool_call_id": f"call{number:05}", "content": content}


@functools.cache
def vocabulary_for(template):
    """One token a byte, and the control tokens that the template spells. `template` is a name of TRL's, or a source."""
    source = template if "{" in template else (TEMPLATES / f"{template}.jinja").read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    # Phi's templates put their role tokens together from parts.
    backend.add_special_tokens(sorted({"<|user|>", "<|assistant|>", *CONTROL.findall(source)}))
    backend.add_tokens(TAGS)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    return Vocabulary(tokenizer)


class Encoding:
    """A row's samples. `shown` has each as text, with its targets between [[ and ]], and `trained` those targets."""

    def __init__(self, template, row, **settings):
        vocabulary = vocabulary_for(template) if isinstance(template, str) else template
        self.tokenizer, found = vocabulary.tokenizer, Findings()
        config = config_from({"model": "unused", "data": "unused", "max_length": 10**6} | settings, Path("config.yaml"))
        document = Document(Place("rows", 1), {"messages": row} if isinstance(row, list) else row)
        self.encoded = PairEncoder(document, config, vocabulary, found).encode()
        if self.encoded.error:
            found.add(self.encoded.error)
        self.samples, self.findings, self.notes = self.encoded.samples, found.listed(), found.notes()
        self.codes = [finding.code for finding in self.findings]
        self.stops = set(self.tokenizer.convert_ids_to_tokens(list(self.encoded.stops)))
        parts = [Preview.of(sample, "", self.tokenizer).parts for sample in self.samples]
        self.texts = ["".join(text for text, _ in each) for each in parts]
        self.shown = ["".join(f"[[{text}]]" if is_target else text for text, is_target in each) for each in parts]
        self.trained = [[text for text, is_target in each if is_target] for each in parts]
