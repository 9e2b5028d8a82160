"""Check a config. Training takes its data, its tokenizer and its new rows from the result, so the two cannot differ."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoTokenizer

from logitless.finetune.checks.adapter import check_named_base, under_adapter
from logitless.finetune.checks.dpo import check_dpo
from logitless.finetune.checks.embeddings import EmbeddingCheck, check_positions
from logitless.finetune.checks.experts import check_experts, check_recurrent_layers
from logitless.finetune.checks.memory import check_memory
from logitless.finetune.checks.packages import check_packages
from logitless.finetune.checks.quantization import check_quantization, check_sharding
from logitless.finetune.checks.rehearsal import rehearse
from logitless.finetune.checks.report import CheckReport, previews
from logitless.finetune.checks.tables import Embeddings, empty_model, stored_embeddings
from logitless.finetune.checks.weights import check_eva, check_rounding, check_same_tokens, check_weights
from logitless.finetune.checks.zero_faults import check_deepspeed, check_ulysses
from logitless.finetune.config import Config
from logitless.finetune.data.build import Data, build_data
from logitless.finetune.data.formats.chat.template import set_chat_template
from logitless.finetune.data.formats.vocabulary import Vocabulary
from logitless.finetune.errors import InputError
from logitless.finetune.findings import Findings
from logitless.finetune.model.lora import check_new_rows, with_empty_lora
from logitless.finetune.model.new_tokens import NewRows
from logitless.finetune.model.pretrained import Pretrained, pretrained
from logitless.finetune.parallel.engines import deepspeed_place, deepspeed_settings
from logitless.finetune.parallel.ulysses import check_heads
from logitless.finetune.run.arguments import checked_training

REMEDY = "Set `repair_tokens: true`, which gives the token a new row and trains it, under LoRA too."
MOST_NAMES = 12
COUNTS = ("samples", "rows", "tokens", "targets")


@dataclasses.dataclass(frozen=True)
class Checked:
    report: CheckReport
    data: Data
    tokenizer: Any
    new_rows: NewRows
    source: Pretrained  # As it was found at the start: its folder may be gone by the end of a run.
    unused_tensors: list[str]  # Of the checkpoint. The language model does not load them.


def check_config(
    config: Config,
    *,
    read_rows: bool = True,
    deepspeed_version: str | None = None,
    rows: Sequence[str] = (),
    will_train: bool = False,
    card: int | None = None,
) -> Checked:
    """`rows` name samples to show, and `card` is the bytes of a GPU to fit in place of the one that is here.

    With `will_train` nothing is rehearsed or estimated, since the caller builds the real thing.
    """
    findings, source, training = Findings(), pretrained(config, "model"), checked_training(config)
    check_settings(config, training, deepspeed_version, findings)
    model, embeddings, unused = check_model(config, source, findings)
    original = pretrained(config, "tokenizer" if config.tokenizer else "model").load(AutoTokenizer)
    set_chat_template(original, config)
    vocabulary = Vocabulary(original, config.fim.family, config.fim.level == "repo")
    data = check_data(config, vocabulary, findings)
    if config.tokenizer:
        check_same_tokens(original, data.uses["input"], embeddings.input.rows, source, config.place, findings)
    check_positions(model, data.longest, config.place, findings)

    has_markers = data.has_markers or config.fim.family != "auto"
    tokenizer = vocabulary.extended if has_markers else original
    added = range(len(original), len(tokenizer))
    tables = EmbeddingCheck(embeddings, model, data.uses, vocabulary, findings, REMEDY, added, config.repair_tokens)
    new_rows = tables.run(read_rows or config.repair_tokens)
    if config.lora is not None and new_rows != NewRows():
        check_new_rows(config, empty_model(source), new_rows)
    check_dpo(config, model, new_rows)

    memory, of_memory = None, list[str]()
    if not will_train:
        rehearse(config, model, tokenizer, data, findings)
        memory, of_memory = check_memory(config, training, model, data.folder, card, findings)
    of_tokens = describe_tokens(vocabulary, has_markers, added, new_rows)
    report = CheckReport(
        findings.listed(),
        [*data.lines(), *(f"  {note}" for note in data.notes), *of_tokens, *of_memory],
        previews(data, tokenizer, rows),
        {split: {key: getattr(totals, key) for key in COUNTS} for split, totals in data.totals.items()},
        list(vocabulary.family.triple),
        None if memory is None else dataclasses.asdict(memory),
    )
    return Checked(report, data, tokenizer, new_rows, source, unused)


def check_settings(config: Config, training: dict[str, Any], deepspeed_version: str | None, findings: Findings) -> None:
    """Check what needs neither the model nor the data."""
    if settings := deepspeed_settings(config):
        place_of = functools.partial(deepspeed_place, config)
        check_deepspeed(settings, training, deepspeed_version, place_of, findings)
    if config.engine == "ulysses":
        check_ulysses(deepspeed_version, config.place, findings)
    check_rounding(config, training, findings)
    check_eva(config, findings)
    check_sharding(config)


def check_model(config: Config, source: Pretrained, findings: Findings) -> tuple[Any, Embeddings, list[str]]:
    """Return the model with its adapter and no weights, its stored tables, and the tensors that it does not load."""
    model = empty_model(source)
    check_quantization(config, model, findings)
    check_packages(config, model, findings)
    check_named_base(config, source, findings)
    embeddings = under_adapter(stored_embeddings(model, source), config, source)
    unused = check_weights(model, source, config.place, findings)
    check_heads(config, model)
    check_packing(config, model, findings)
    check_recurrent_layers(config, model, findings)
    model = with_empty_lora(model, config)
    check_experts(config, model, findings)
    return model, embeddings, unused


def check_data(config: Config, vocabulary: Vocabulary, findings: Findings) -> Data:
    data = build_data(config, vocabulary)
    for finding in data.findings:
        findings.add(finding)
    check_evaluation(config, data)
    check_tokenizer(config, vocabulary, findings)
    return data


def check_evaluation(config: Config, data: Data) -> None:
    is_wanted = config.training.get("eval_strategy", "no") not in ("no", False) or config.training.get("eval_on_start")
    if is_wanted and data.totals["train"].rows and not data.totals["eval"].rows and config.eval_data is None:
        raise InputError(
            f"{config.file}: training asks for evaluation, but there is no data for it. Set eval_data or eval_fraction."
        )


def check_packing(config: Config, model: Any, findings: Findings) -> None:
    """Only `train` can prove a leak, which takes the weights. Recurrent layers come with a convolution over tokens."""
    if config.packing and any(isinstance(module, torch.nn.Conv1d) for module in model.get_decoder().modules()):
        message = "this model has convolutions over tokens, through which a packed sample may see the one before it."
        findings.warn("packing-may-leak", config.place, message, "Remove `packing`, or `train` may refuse.")


def check_tokenizer(config: Config, vocabulary: Vocabulary, findings: Findings) -> None:
    place, own, chosen = config.place, vocabulary.own_family, vocabulary.family
    if vocabulary.end is None:
        message = "the tokenizer has no end token, so no sample teaches the model to stop."
        findings.warn("no-end-token", place, message, "Set eos_token in its tokenizer_config.json.")
    if own.triple != chosen.triple and all(marker in vocabulary.ids for marker in own.triple):
        message = f"fim: family is {chosen.name}, but the model already knows the markers of {own.name}."
        findings.warn("foreign-marker", place, message, "Remove `family`.", token=chosen.triple[0])


def describe_tokens(vocabulary: Vocabulary, has_markers: bool, added: range, rows: NewRows) -> list[str]:
    lines = []
    if has_markers:
        new = f"; added to the tokenizer: {' '.join(vocabulary.missing)}" if vocabulary.missing else ""
        lines.append(f"Markers: those of {vocabulary.family.name}{new}")
    if repaired := [vocabulary.name(index) for index in sorted({*rows.input, *rows.output}) if index not in added]:
        more = f" and {len(repaired) - MOST_NAMES:,} more" if len(repaired) > MOST_NAMES else ""
        lines.append(f"repair_tokens gives new rows to {repaired[:MOST_NAMES]}{more}")
    return lines
