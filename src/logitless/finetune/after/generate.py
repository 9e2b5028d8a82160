"""Answer a prompt, fill in a middle, or chat. Only the model's text goes to stdout."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.decoders import DecodeStream

from logitless.finetune.after.prompts import Form, Prompter
from logitless.finetune.after.saved import Loading, Saved
from logitless.finetune.data.formats.chat.messages import Chat, Message, read_chat
from logitless.finetune.errors import InputError, RowError, counted, printable
from logitless.finetune.model.generation import stops_of
from logitless.finetune.text_files import is_unicode, read_text


@dataclasses.dataclass(frozen=True)
class Request:
    prompt: str | None = None
    suffix: str | None = None
    path: str | None = None
    form: Form | None = None
    system: str | None = None
    tools: Path | None = None
    max_new_tokens: int = 256
    temperature: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        is_chat = self.form == "chat" or self.system is not None or self.tools is not None
        if self.max_new_tokens < 1:
            raise InputError(f"--max-new-tokens must be at least 1, not {self.max_new_tokens}.")
        if self.temperature is not None and not 0 <= self.temperature < float("inf"):
            raise InputError(f"--temperature must be at least 0 and finite, not {self.temperature}.")
        if self.seed is not None and not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be at least 0 and below {2**32}, not {self.seed}.")
        if is_chat and (self.form == "text" or self.suffix is not None):
            raise InputError("--chat, --system and --tools are for a chat, and do not go with --text or --suffix.")
        if self.suffix is not None and self.prompt is None:
            raise InputError("--suffix needs a PROMPT, which is the text before the middle. It may be ''.")
        if self.path is not None and self.suffix is None:
            raise InputError("--path is for a fill-in-the-middle request, and needs --suffix.")


def note(line: str) -> None:
    print(printable(line), file=sys.stderr)


def generate(loading: Loading, request: Request, assignments: Sequence[str] = ()) -> None:
    session = Session(Saved(loading, assignments), request)
    if request.prompt is not None:
        session.answer(sys.stdin.read() if request.prompt == "-" else request.prompt)
        return
    session.prompt_ids("Hello")  # Whatever is wrong with the template or the model shows before the user has typed.
    session.model  # noqa: B018
    note(f"Each line is {'a turn of one chat' if session.is_chat else 'a text to continue'}. Ctrl-D ends it.")
    for line in typed_lines():
        session.answer(line)


def typed_lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  With it, `input` has line editing and a history.
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " if is_terminal else "")).strip():
                yield line


class Session:
    def __init__(self, saved: Saved, request: Request) -> None:
        self.saved, self.request, self.prompter = saved, request, Prompter(saved)
        form = request.form or ("chat" if request.system or request.tools else self.prompter.usual_form())
        self.is_chat = form == "chat" and request.suffix is None
        try:
            fields = {"system": request.system or "", "tools": read_text(request.tools) if request.tools else []}
            self.history = read_chat(fields, "messages")
        except RowError as error:
            raise InputError(f"{request.tools}: {error}") from error

    @functools.cached_property
    def model(self) -> Any:
        """It loads late, so that a prompt is refused without the wait."""
        model = self.saved.load()
        if self.request.seed is not None:
            transformers.set_seed(self.request.seed)
        return model

    def prompt_ids(self, prompt: str) -> list[int]:
        request = self.request
        if not all(is_unicode(text or "") for text in (prompt, request.suffix, request.system, request.path)):
            raise InputError("the prompt is not valid UTF-8.")
        if request.suffix is not None:
            return self.prompter.infill(prompt, request.suffix, request.path)
        if self.is_chat:
            return self.prompter.chat(Chat([*self.history.messages, Message("user", prompt)], self.history.tools))
        if not (ids := self.prompter.text(prompt)):
            raise InputError("the prompt is empty, and this tokenizer has no start token to go on from.")
        return ids

    def answer(self, prompt: str) -> None:
        ids = self.prompt_ids(prompt)
        model, printer = self.model, Printer(self.saved.tokenizer, stops_of(self.model))
        most = self.room_after(ids)
        given = torch.tensor([ids], device=model.device)
        options = {"max_new_tokens": most, "pad_token_id": self.saved.tokenizer.pad_token_id or 0, **self.sampling()}
        model.generate(
            input_ids=given, attention_mask=torch.ones_like(given), streamer=printer, use_cache=True, **options
        )
        if not printer.has_stopped:
            limit = "--max-new-tokens" if most == self.request.max_new_tokens else "the model's last position"
            note(f"Cut off after {counted(most, 'token')}, at {limit}.")
        if self.is_chat:
            self.history.messages.extend([Message("user", prompt), Message("assistant", printer.text.strip())])

    def room_after(self, ids: list[int]) -> int:
        architecture = self.model.config.get_text_config()
        if max(ids) >= architecture.vocab_size:
            raise InputError(
                f"the prompt has {self.saved.vocabulary.name(max(ids))!r}, for which the model has no row."
            )
        positions = getattr(architecture, "max_position_embeddings", None) or 0
        if 0 < positions <= len(ids):
            raise InputError(f"the prompt has {len(ids):,} tokens, and the model only {positions:,} positions.")
        return min(self.request.max_new_tokens, positions - len(ids)) if positions > 0 else self.request.max_new_tokens

    def sampling(self) -> dict[str, Any]:
        """Without a temperature the model's generation config decides, but for beams, which cannot be streamed."""
        temperature, one = self.request.temperature, {"num_beams": 1, "num_return_sequences": 1}
        if temperature is None:
            return one
        return one | ({"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False})


class Printer:
    """A streamer for `generate`. It decodes after the prompt, so that the first token keeps its leading space.

    Control tokens are shown, since tool calls are written with them, but not the one that stops the model.
    """

    def __init__(self, tokenizer: Any, stops: list[int]) -> None:
        self.backend, self.stream = tokenizer.backend_tokenizer, DecodeStream(skip_special_tokens=False)
        self.stops, self.text = stops, ""
        self.has_prompt = self.has_stopped = False

    def put(self, ids: torch.Tensor) -> None:
        for token in ids.flatten().tolist():
            self.has_stopped = self.has_prompt and token in self.stops
            piece = None if self.has_stopped else self.stream.step(self.backend, token)
            if piece and self.has_prompt:
                self.text += piece
                shown = "\t".join(map(printable, piece.split("\t"))) if sys.stdout.isatty() else piece
                print(shown, end="", flush=True)
        self.has_prompt = True

    def end(self) -> None:
        print(flush=True)
