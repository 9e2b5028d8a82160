"""Read a row that is already tokenised, and find the faults that only such a row can have."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from logitless.finetune.data.formats.special_tokens import check_split
from logitless.finetune.data.formats.vocabulary import Vocabulary
from logitless.finetune.data.readers.json_rows import list_field
from logitless.finetune.data.samples import Sample
from logitless.finetune.errors import RowError, brief
from logitless.finetune.findings import Findings, Place
from logitless.ops.checks import IGNORE_INDEX

# Above any vocabulary. Whether a smaller id fits is decided against the model, outside the cache.
ID_LIMIT = 2**22
# A chat template may put a line break after its end-of-turn token.
END_WINDOW = 2
# TRL's: a token is a target only where each of these is 1.
TARGET_MASKS = ("completion_mask", "assistant_masks")
MASKS = ("attention_mask", *TARGET_MASKS)


def tokens_sample(fields: Mapping[str, Any], place: Place, vocabulary: Vocabulary, findings: Findings) -> Sample | None:
    """Return None after reporting an error. Without `labels` or a mask, every token is a target."""
    ids = integers(fields, "input_ids")
    columns = {key: integers(fields, key) for key in ("labels", *MASKS) if has(fields, key)}
    for key, values in columns.items():
        if len(values) != len(ids):
            raise RowError(f"there are {len(ids)} input_ids but {len(values)} in {key!r}.")
    labels = columns.get("labels", ids)
    for key in columns.keys() & TARGET_MASKS:
        labels = np.where(columns[key] != 0, labels, IGNORE_INDEX)
    if (mask := columns.get("attention_mask")) is not None:
        ids, labels = ids[mask != 0], labels[mask != 0]
    if not in_range(ids, labels, place, findings):
        return None
    sample = Sample(ids.astype(np.int32), labels.astype(np.int32)).take(slice(None))
    check_alignment(sample, place, findings)
    check_start(sample, place, vocabulary, findings)
    if vocabulary.own_triple[0] not in ids:
        text = vocabulary.with_controls.decode(ids.tolist(), skip_special_tokens=True)
        check_split(text, place, vocabulary, findings)
    return sample


def has(fields: Mapping[str, Any], key: str) -> bool:
    return fields.get(key, "") != ""


def integers(fields: Mapping[str, Any], key: str) -> np.ndarray:
    values = list_field(fields, key)
    if not set(map(type, values)) <= ({int, bool} if key in MASKS else {int}):
        # A table library writes a column of integers as 5.0 once one of its values has been missing.
        values = [int(value) if type(value) is float and value.is_integer() else value for value in values]
        if wrong := [value for value in values if type(value) is not int]:
            raise RowError(f"{key!r} must hold whole numbers, not {brief(wrong[0])}.")
    try:
        return np.array(values, np.int64)
    except OverflowError as error:
        raise RowError(f"{key!r} holds {brief(max(values, key=abs))}, which is no token.") from error


def in_range(ids: np.ndarray, labels: np.ndarray, place: Place, findings: Findings) -> bool:
    wrong_ids = ids[(ids < 0) | (ids >= ID_LIMIT)]
    wrong_labels = labels[((labels < 0) & (labels != IGNORE_INDEX)) | (labels >= ID_LIMIT)]
    if len(wrong_ids):
        message = f"input_ids holds {wrong_ids[0]}, which is no row of any embedding."
        fix = "Pad input_ids with a real token. Only labels are masked with -100."
        findings.error("id-out-of-range", place, message, fix, token=str(wrong_ids[0]))
    elif -1 in wrong_labels:
        message = "labels are masked with -1, but the loss ignores only -100."
        findings.error("label-minus-one", place, message, "Mask labels with -100.", token="-1")
    elif len(wrong_labels):
        message = f"labels holds {wrong_labels[0]}, which is neither a token nor -100."
        findings.error("label-out-of-range", place, message, "Mask labels with -100.", token=str(wrong_labels[0]))
    return not len(wrong_ids) and not len(wrong_labels)


def check_alignment(sample: Sample, place: Place, findings: Findings) -> None:
    is_target = sample.labels[:-1] != IGNORE_INDEX
    labels = sample.labels[:-1][is_target]
    if (labels != sample.input_ids[:-1][is_target]).any() and (labels == sample.input_ids[1:][is_target]).all():
        message = "each label is the next input id, and the model will shift the labels once more."
        findings.error("labels-shifted", place, message, "Give labels at the same positions as their input_ids.")


def check_start(sample: Sample, place: Place, vocabulary: Vocabulary, findings: Findings) -> None:
    start = vocabulary.start[0] if vocabulary.start else vocabulary.tokenizer.bos_token_id
    if sample.input_ids[:2].tolist() == [start, start]:
        findings.warn(
            "double-bos",
            place,
            f"the sample opens with {vocabulary.name(start)!r} twice, and a prompt will have it once.",
            "A chat template writes the start token itself, so tokenise its text with add_special_tokens=False. If "
            "this is padding, give an attention_mask.",
            token=vocabulary.name(start),
        )


def check_ending(sample: Sample, place: Place, vocabulary: Vocabulary, findings: Findings) -> None:
    """Warn if a sample that someone else laid out is cut short, or does not teach the model to stop."""
    prefix_marker, _, middle_marker = vocabulary.own_triple
    ids, last_targets = sample.input_ids, sample.labels[sample.labels != IGNORE_INDEX][-END_WINDOW:].tolist()
    if prefix_marker in ids and middle_marker not in ids:
        findings.warn(
            "cut-from-the-right",
            place,
            "the sample has a prefix marker but no middle marker. Truncation from the right has cut off its middle.",
            "Cut the prefix's start and the suffix's end instead. Rows of prefix, middle and suffix are cut so.",
            token=vocabulary.family.triple[2],
        )
    elif last_targets and vocabulary.endings.isdisjoint(last_targets):
        end = vocabulary.infill_end if middle_marker in ids else vocabulary.end
        name = None if end is None else vocabulary.name(end)
        findings.warn(
            "no-end-token",
            place,
            f"the last target is {vocabulary.name(last_targets[-1])!r}, so the model does not learn to stop.",
            f"End the sample with {name or 'an end token'} and give it a label. Masking every pad token masks it "
            "too if the two are the same, and truncation from the right removes it.",
            token=name,
        )
