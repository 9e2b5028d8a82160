"""Make a prompt's ids with training's own encoders, so that they are those which came before a target there."""

import dataclasses
from typing import Literal

from logitless.finetune.after.saved import Saved
from logitless.finetune.data.documents import Document, SourceFile
from logitless.finetune.data.formats.chat.disguise import disguised, encode_disguised, texts_in
from logitless.finetune.data.formats.chat.messages import Chat, Message, alpaca_prompt
from logitless.finetune.data.formats.chat.template import template_for
from logitless.finetune.data.formats.fim import Parts, Repository, infill_sample
from logitless.finetune.data.formats.special_tokens import reads_controls
from logitless.finetune.errors import InputError, brief
from logitless.finetune.findings import Findings, Place

Form = Literal["chat", "text"]


@dataclasses.dataclass(frozen=True)
class Prompter:
    saved: Saved

    def usual_form(self) -> Form:
        """A model with a chat template may have been trained on plain prompts alone. Rows of ids tell nothing."""
        formats = set(self.saved.record.formats) - {"tokens"}
        is_chat = formats & {"chat", "alpaca"} if formats else self.saved.tokenizer.chat_template
        return "chat" if is_chat else "text"

    def reads_controls(self, texts: list[str], may_be_formatted: bool = True) -> bool:
        choice, vocabulary = self.saved.config.special_tokens, self.saved.vocabulary
        return reads_controls(texts, choice, may_be_formatted, Place("the prompt"), vocabulary, Findings())

    def text(self, prompt: str) -> list[int]:
        return self.saved.vocabulary.text(prompt, self.reads_controls([prompt])).tolist()

    def chat(self, chat: Chat) -> list[int]:
        vocabulary = self.saved.vocabulary
        if not vocabulary.tokenizer.chat_template:
            if "alpaca" in self.saved.record.formats and not chat.tools:
                return self.text(alpaca_prompt(Chat([*chat.messages, Message("assistant", "")])))
            raise InputError("this model has no chat template. Give it one with --set chat_template=FILE.")
        template = template_for(vocabulary, chat.tools, self.saved.config.chat_template_kwargs)
        texts = texts_in(chat)
        with_controls = self.reads_controls(texts, may_be_formatted=False)
        chat, originals = (chat, {}) if with_controls else disguised(chat, texts, vocabulary)
        text = template.render(chat.messages, chat.tools, prompt=True)
        return encode_disguised(text, originals, vocabulary)[:, 0].tolist()

    def infill(self, prefix: str, suffix: str, path: str | None) -> list[int]:
        """`path` is a repository's name and a file's path in it."""
        vocabulary, config = self.saved.vocabulary, self.saved.config
        if missing := [marker for marker in vocabulary.family.triple if marker in vocabulary.missing]:
            raise InputError(f"this model cannot fill in a middle: its tokenizer has no marker such as {missing[0]}.")
        sample = infill_sample(Parts(prefix, "", suffix), vocabulary, suffix_first=config.fim.spm_rate > 0.5)
        if path is not None:
            repository, _, file = path.partition("/")
            if not (repository and file):
                raise InputError(f"--path must be REPOSITORY/FILE, not {brief(path)}.")
            if config.fim.level != "repo" or vocabulary.missing:
                raise InputError("--path is for a model that was trained with `fim: {level: repo}`.")
            document = Document(Place(path), file=SourceFile(repository, file, ""))
            sample = Repository(document, vocabulary, config.max_length).around(sample)
        return sample.input_ids[: len(sample) - sample.targets].tolist()
