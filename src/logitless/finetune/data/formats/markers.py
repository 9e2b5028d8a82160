"""How each family of code models spells its fill-in-the-middle markers."""

import dataclasses
from collections.abc import Container


@dataclasses.dataclass(frozen=True)
class Family:
    name: str
    triple: tuple[str, str, str]  # The prefix, suffix and middle markers.
    # A family with no markers for repositories borrows Qwen's.
    repository: str | None = "<|repo_name|>"
    file: str = "<|file_sep|>"
    end: str | None = None  # Else the tokenizer's end token.
    path_in_prefix: bool = False
    before_prefix: str = ""

    def markers(self, for_repositories: bool = True) -> list[str]:
        return [*self.triple, *(filter(None, (self.repository, self.file)) if for_repositories else ())]


BARRED = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
BARE = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
# These look like ASCII, but have full-width bars and SentencePiece's sign for a space.
DEEPSEEK = ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>")
FAMILIES = {
    family.name: family
    for family in (
        Family("qwen2.5-coder", BARRED, end="<|endoftext|>"),
        Family("starcoder2", BARE, "<repo_name>", "<file_sep>", "<|endoftext|>", path_in_prefix=True),
        Family("codeqwen1.5", BARE, "<reponame>", "<file_sep>"),
        Family("codegemma", BARRED, None, "<|file_separator|>"),
        Family("deepseek-coder", DEEPSEEK),
        Family("codellama", ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"), end="\u2581<EOT>", before_prefix=" "),
    )
}
# Spellings that no tokenizer above has, but that people write: the first two by retyping what they saw.
LOOKALIKES = {
    "deepseek-coder, retyped in ASCII": ("<|fim_begin|>", "<|fim_hole|>", "<|fim_end|>"),
    "codellama, without its leading \u2581": ("<PRE>", "<SUF>", "<MID>"),
    "santacoder": ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
}


def known_triples() -> dict[tuple[str, str, str], str]:
    """Map each spelling of the three markers to who uses it."""
    triples = {triple: name for name, triple in LOOKALIKES.items()}
    for family in FAMILIES.values():
        triples[family.triple] = " and ".join(each.name for each in FAMILIES.values() if each.triple == family.triple)
    return triples


def closest_family(tokens: Container[str]) -> Family:
    """Find the family whose three markers are there. Repository markers break a tie, or decide if there are none."""

    def score(family: Family) -> tuple[int, int]:
        return sum(marker in tokens for marker in family.triple), sum(marker in tokens for marker in family.markers())

    return max(FAMILIES.values(), key=score)
