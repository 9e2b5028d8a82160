"""Find markers that are spelt out in a text, and say what becomes of them."""

from collections.abc import Iterable

from logitless.finetune.data.formats.markers import FAMILIES, known_triples
from logitless.finetune.data.formats.vocabulary import Vocabulary
from logitless.finetune.findings import Findings, Place

TRIPLES = known_triples()


def reads_controls(
    texts: list[str], choice: str, may_be_formatted: bool, place: Place, vocabulary: Vocabulary, findings: Findings
) -> bool:
    """Tell whether the control tokens that a row spells are tokens, and report those that go astray either way.

    `choice` is the config's `special_tokens`.
    """
    whole = "".join(texts)
    if vocabulary.marker_pattern.search(whole) is None:
        return False
    if choice == "tokens" or (choice == "auto" and may_be_formatted and is_formatted(whole, vocabulary)):
        check_formatted(whole, place, vocabulary, findings)
        return True
    is_laid_out = choice == "auto" and any(is_formatted(text, vocabulary) for text in texts)
    if not (is_laid_out and check_split(whole, place, vocabulary, findings)):
        check_content([whole], place, vocabulary, findings)
    return False


def is_formatted(text: str, vocabulary: Vocabulary) -> bool:
    """A text that opens with a marker was laid out for the model by whoever wrote it."""
    return vocabulary.marker_pattern.match(text.lstrip()) is not None


def check_formatted(text: str, place: Place, vocabulary: Vocabulary, findings: Findings) -> None:
    """Report a marker that is meant as a token, and is none of this tokenizer's."""
    spelt = set(vocabulary.marker_pattern.findall(text)) - vocabulary.controls.keys()
    for triple in TRIPLES:
        if found := [marker for marker in triple if marker in spelt]:
            report_unknown(found[0], triple, place, vocabulary, findings)
            return


def check_content(texts: Iterable[str], place: Place, vocabulary: Vocabulary, findings: Findings) -> None:
    """Warn of a marker that stays text. `place` gains a line if it is a whole file."""
    for text in texts:
        for found in vocabulary.marker_pattern.finditer(text):
            # `<PRE>` alone is HTML.
            if found[0] != "<PRE>" or "<MID>" in text:
                at = Place(place.file, text.count("\n", 0, found.start()) + 1) if place.line is None else place
                findings.warn(
                    "marker-in-content",
                    at,
                    f"the content spells {found[0]!r}. It is trained as plain text, not as a control token.",
                    "Nothing, if the text only mentions it. If rows spell tokens on purpose, set "
                    "`special_tokens: tokens`.",
                    token=found[0],
                )
                return


def check_split(text: str, place: Place, vocabulary: Vocabulary, findings: Findings) -> bool:
    """Report a `text` that spells all three markers of a family, which no mere mention does. Return whether so."""
    for triple in TRIPLES:
        if all(marker in text for marker in triple):
            report_unknown(triple[0], triple, place, vocabulary, findings)
            return True
    return False


def report_unknown(
    marker: str, triple: tuple[str, str, str], place: Place, vocabulary: Vocabulary, findings: Findings
) -> None:
    own = vocabulary.family.triple
    pieces = [vocabulary.name(int(index)) for index in vocabulary.pieces([marker])[0]]
    splits = f"{marker!r} is split into {len(pieces)} tokens, {pieces}"
    as_rows = "or give rows of prefix, middle and suffix"
    has_own = all(each in vocabulary.controls for each in own)
    if has_own and triple != own:
        respell = ", ".join(f"{theirs} as {ours}" for theirs, ours in zip(triple, own, strict=True))
        owner = TRIPLES[triple]
        message = f"{splits}: it is a marker of {owner}, and this tokenizer has those of {vocabulary.family.name}."
        findings.error("foreign-marker", place, message, f"Write {respell}, {as_rows}.", token=marker)
        return
    family = next((name for name, family in FAMILIES.items() if family.triple == triple), None)
    if has_own:
        fix = "Tokenise the data again with this tokenizer, or set `special_tokens: tokens` if the rows are text."
    elif family:
        fix = f"Set `fim: {{family: {family}}}` to add the markers to the tokenizer, {as_rows}."
    else:
        fix = "Give rows of prefix, middle and suffix, and the right markers are put in."
    findings.error("split-marker", place, f"{splits}, so the model sees no marker.", fix, token=marker)
