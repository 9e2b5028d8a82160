"""Turn a document into samples that fit `max_length`, and report whatever is wrong with it or lost."""

import dataclasses
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from logitless.finetune.config import Config
from logitless.finetune.data.documents import FORMATS, Document, is_rejected, normalised, text_field
from logitless.finetune.data.formats.chat.disguise import disguised, texts_in
from logitless.finetune.data.formats.chat.messages import (
    Chat,
    alpaca_prompt,
    as_context,
    as_object,
    read_alpaca,
    read_chat,
)
from logitless.finetune.data.formats.chat.template import Template, template_for
from logitless.finetune.data.formats.chat.turns import DroppedTargetError
from logitless.finetune.data.formats.chat.windows import OTHER_TEMPLATE, Windows, needs
from logitless.finetune.data.formats.endings import ended, stops_in, without_end
from logitless.finetune.data.formats.fim import Parts, Repository, choose_middle, chunks, infill_sample
from logitless.finetune.data.formats.special_tokens import check_content, reads_controls
from logitless.finetune.data.formats.tokens import check_ending, tokens_sample
from logitless.finetune.data.formats.vocabulary import Vocabulary
from logitless.finetune.data.samples import (
    Sample,
    cut_oldest,
    cut_outer_ends,
    marker_positions,
    shared_length,
    split_into_windows,
)
from logitless.finetune.errors import RowError, brief, counted
from logitless.finetune.findings import Finding, Findings, Place

Fields = Mapping[str, Any]
KEEPS_REASONING = "TRL's chat_templates/*_training.jinja keep reasoning that is written in <think> tags."


@dataclasses.dataclass(frozen=True)
class Encoded:
    samples: list[Sample]
    places: list[Place]  # One for each sample.
    has_markers: bool  # That were put in here, so that the tokenizer must have them.
    kinds: list[str]  # One for each sample. `check` shows the first of each kind.
    stops: frozenset[int]  # The tokens at which the samples teach the model to stop.
    is_pair: bool = False  # Then the samples are the chosen and the rejected one.
    error: Finding | None = None  # Why the row is bad, if it can be skipped without losing others.


class Encoder:
    """Encodes one document. Each format has the method of its name."""

    def __init__(self, document: Document, config: Config, vocabulary: Vocabulary, findings: Findings) -> None:
        self.document, self.place = document, document.place
        self.config, self.vocabulary, self.findings = config, vocabulary, findings
        self.has_markers = False
        self.places: list[Place] = []  # Only where they differ, as those of a source file's stretches do.
        self.kinds: list[str] = []  # Only those of a chat's samples.
        self.stops: set[int] = set()  # Likewise.

    def encode(self) -> Encoded:
        try:
            name, samples = self.read()
        except DroppedTargetError as error:
            message = f"{error}, which the model is to learn. The row is left out."
            fix = f"{OTHER_TEMPLATE} {KEEPS_REASONING}" if error.what == "reasoning" else OTHER_TEMPLATE
            return self.failed(Finding("error", "dropped-target", self.place, message, fix, token=error.what))
        except RowError as error:
            return self.failed(Finding("error", "broken-row", self.place, str(error), "Correct the row, or remove it."))
        if not self.kinds:
            self.kinds = [self.kind_of(sample, name) for sample in samples]
            self.stops = stops_in(samples, self.vocabulary, self.config.max_length)
            if self.config.loss_on == "all":
                samples = [Sample.trained_from(sample.input_ids, 1) for sample in samples]
        places = self.places or [self.place] * len(samples)
        return Encoded(samples, places, self.has_markers, self.kinds, frozenset(self.stops), name == "pair")

    def read(self) -> tuple[str, list[Sample]]:
        """Return the document's format and its samples."""
        if self.document.problem:
            raise RowError(self.document.problem)
        fields = normalised(self.document.fields.items(), None if self.document.file else self.config.schema.renames)
        name = self.config.schema.format_of(fields)
        self.note_unused(fields, name)
        return name, [] if is_rejected(fields, name, self.place, self.findings) else getattr(self, name)(fields)

    def failed(self, error: Finding) -> Encoded:
        if self.document.may_hide_rows:
            self.findings.add(error)
        return Encoded([], [], False, [], frozenset(), error=None if self.document.may_hide_rows else error)

    def kind_of(self, sample: Sample, name: str) -> str:
        return "infill" if name == "text" and self.vocabulary.triple[2] in sample.input_ids else name

    def note_unused(self, fields: Fields, name: str) -> None:
        needed, optional = FORMATS[name]
        if name == "completion" and isinstance(fields["prompt"], list):
            optional = FORMATS["chat"].optional
        if unused := sorted(key for key, value in fields.items() if key not in needed + optional and value != ""):
            self.findings.note(f"with fields that are not trained on: {brief(unused)}", "row", self.place)

    def tokens(self, fields: Fields) -> list[Sample]:
        sample = tokens_sample(fields, self.place, self.vocabulary, self.findings)
        if sample is None:
            return []
        check_ending(sample, self.place, self.vocabulary, self.findings)
        is_plain = sample.targets == len(sample) - 1 > 0 and self.vocabulary.own_triple[2] not in sample.input_ids
        return split_into_windows(sample, self.config.max_length) if is_plain else self.fitted(sample)

    def infill(self, fields: Fields) -> list[Sample]:
        """An empty middle is a sample too: it teaches that nothing is missing."""
        parts = Parts(*(text_field(fields, key) for key in ("prefix", "middle", "suffix")))
        texts = (parts.prefix, parts.middle, parts.suffix)
        if not any(texts):
            return self.no_target()
        check_content(texts, self.place, self.vocabulary, self.findings)
        rate = self.config.fim.spm_rate
        self.has_markers = True
        return self.fitted(infill_sample(parts, self.vocabulary, rate > 0 and self.rng(*texts).random() < rate))

    def chat(self, fields: Fields) -> list[Sample]:
        return self.conversation(read_chat(fields, "messages"), fields)

    def alpaca(self, fields: Fields) -> list[Sample]:
        chat = read_alpaca(fields)
        if self.vocabulary.tokenizer.chat_template:
            return self.conversation(chat, fields)
        return self.completion({"prompt": alpaca_prompt(chat), "completion": chat.messages[-1].content})

    def conversation(self, chat: Chat, fields: Fields) -> list[Sample]:
        template = self.template(chat, fields)
        if self.config.loss_on == "last" and chat.targets:
            last = chat.targets[-1]
            chat = Chat([*map(as_context, chat.messages[:last]), chat.messages[last]], chat.tools)
        answers = [chat.messages[index] for index in chat.targets]
        if not any(answer.content or answer.calls or answer.reasoning for answer in answers):
            return self.no_target()
        chat, originals = self.disguised(chat)
        windows = Windows(chat, template, originals, self.config, self.vocabulary, self.place, self.findings)
        made = windows.samples()
        self.kinds, self.stops = [each.kind for each in made], windows.stops
        return [each.sample for each in made]

    def template(self, chat: Chat, fields: Fields) -> Template:
        own_options = as_object(fields.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
        return template_for(self.vocabulary, chat.tools, self.config.chat_template_kwargs | own_options)

    def disguised(self, chat: Chat) -> tuple[Chat, dict[int, str]]:
        """Hide the control tokens that a chat's content spells, unless they are to be tokens."""
        texts = texts_in(chat)
        with_controls = self.reads_controls(texts, may_be_formatted=False)
        return (chat, {}) if with_controls else disguised(chat, texts, self.vocabulary)

    def completion(self, fields: Fields) -> list[Sample]:
        if isinstance(fields["prompt"], list) and isinstance(fields["completion"], list):
            return self.conversation(read_chat(fields, "completion", "prompt"), fields)
        prompt, completion = text_field(fields, "prompt"), text_field(fields, "completion")
        if not completion:
            return self.no_target()
        with_controls = self.reads_controls([prompt, without_end(completion, self.vocabulary)])
        return self.fitted(self.completed(prompt, completion, with_controls))

    def completed(self, prompt: str, completion: str, with_controls: bool) -> Sample:
        whole = prompt + (completion if with_controls else without_end(completion, self.vocabulary))
        # Tokenised alone, a completion would gain a leading space from some tokenizers. A token that straddles the
        # boundary is a target, since the model has to produce a part of it.
        prompt_ids, ids = (self.vocabulary.text(each, with_controls) for each in (prompt, whole))
        return Sample.trained_from(ended(ids, self.vocabulary), shared_length(prompt_ids, ids))

    def text(self, fields: Fields) -> list[Sample]:
        text, file, fim = text_field(fields, "text"), self.document.file, self.config.fim
        if not text.strip():
            if file:
                self.findings.note("skipped as empty", "file", self.place)
            return [] if file else self.no_target()
        if file:
            check_content([text], self.place, self.vocabulary, self.findings)
        elif self.reads_controls([without_end(text, self.vocabulary)]):
            return self.formatted(text)
        else:
            text = without_end(text, self.vocabulary)
        if text and fim.rate and (self.document.is_code or fim.text):
            return self.source(text)
        return self.windows(ended(self.vocabulary.text(text), self.vocabulary))

    def formatted(self, text: str) -> list[Sample]:
        ids = ended(self.vocabulary.text(text, with_controls=True), self.vocabulary)
        if markers := marker_positions(ids, self.vocabulary.triple):
            return self.fitted(Sample.trained_from(ids, markers[2] + 1))
        check_ending(Sample.trained_from(ids, 1), self.place, self.vocabulary, self.findings)
        return self.windows(ids)

    def source(self, text: str) -> list[Sample]:
        fim, vocabulary, max_length = self.config.fim, self.vocabulary, self.config.max_length
        rng = self.rng(text)
        in_repository = fim.level == "repo" and self.document.file is not None
        repository = Repository(self.document, vocabulary, max_length) if in_repository else None
        stretches = list(chunks(text, vocabulary, fim, max_length))
        samples, line = [], 1
        for number, chunk in enumerate(stretches, start=1):
            if self.document.file:
                self.place, line = Place(self.place.file, line), line + chunk.count("\n")
            if rng.random() < fim.rate:
                self.has_markers = True
                sample = infill_sample(choose_middle(chunk, fim, rng), vocabulary, rng.random() < fim.spm_rate)
                samples += self.fitted(repository.around(sample) if repository else sample, is_ours=True)
            else:
                ids = vocabulary.text(chunk)
                samples += self.windows(ended(ids, self.vocabulary) if number == len(stretches) else ids)
            self.places += [self.place] * (len(samples) - len(self.places))
        return samples

    def rng(self, *texts: str) -> random.Random:
        """Seed by content, so that a sample does not depend on its file's name, its line or its neighbours."""
        return random.Random("\0".join([str(self.config.data_seed), *texts]))

    def reads_controls(self, texts: list[str], may_be_formatted: bool = True) -> bool:
        choice = self.config.special_tokens
        return reads_controls(texts, choice, may_be_formatted, self.place, self.vocabulary, self.findings)

    def windows(self, ids: np.ndarray) -> list[Sample]:
        return split_into_windows(Sample.trained_from(ids, 1), self.config.max_length)

    def no_target(self) -> list[Sample]:
        message = "the row has no target: no text, middle, completion, assistant's turn or label. It is left out."
        self.findings.warn("no-target", self.place, message, "Give it something to learn from, or remove it.")
        return []

    def fitted(self, sample: Sample, is_ours: bool = False) -> list[Sample]:
        """Cut a sample to `max_length`. `is_ours` if it was drawn from a file here, with context of our choosing."""
        if not sample.targets:
            return self.no_target()
        limit = self.config.max_length
        if len(sample) <= limit:
            return [sample]
        head, markers = self.kept_start(sample), marker_positions(sample.input_ids, self.vocabulary.triple)
        kept = cut_outer_ends(sample, markers, limit, head) if markers else cut_oldest(sample, limit, head)
        if kept is None or not is_ours:
            self.report_cut(sample, kept)
        return [] if kept is None else [kept]

    def kept_start(self, sample: Sample) -> int:
        """Count the first tokens that no cut removes: the start token, if the sample has one."""
        return int(sample.input_ids[0] == self.vocabulary.tokenizer.bos_token_id)

    def report_cut(self, sample: Sample, kept: Sample | None) -> None:
        over = f"the sample has {len(sample):,} tokens, and max_length is {self.config.max_length:,}."
        fix = needs(len(sample))
        if kept is None:
            message = f"{over} Its middle or answer does not fit whole, so it is left out."
            self.findings.warn("target-too-long", self.place, message, fix, lost_tokens=len(sample))
            return
        lost, lost_targets = len(sample) - len(kept), sample.targets - kept.targets
        among = f", {lost_targets:,} of them with labels" if lost_targets else ""
        message = f"{over} It loses {counted(lost, 'token')} of outer context{among}, and keeps its middle or answer."
        self.findings.warn("truncated", self.place, message, fix, lost_tokens=lost)
