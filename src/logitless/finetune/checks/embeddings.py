"""Hold the tokens that the data uses against the model's embeddings."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from logitless.finetune.checks.tables import Embeddings, Table, UnreadableTableError, trains
from logitless.finetune.checks.untrained import Untrained, find_untrained
from logitless.finetune.data.formats.vocabulary import Vocabulary
from logitless.finetune.data.usage import Uses
from logitless.finetune.findings import Findings, Place
from logitless.finetune.model.new_tokens import NewRows


@dataclasses.dataclass
class EmbeddingCheck:
    embeddings: Embeddings
    model: Any  # With its adapters, and with or without weights. It tells what is frozen.
    uses: Uses
    vocabulary: Vocabulary
    findings: Findings
    remedy: str
    added: Collection[int] = ()  # These get their rows anyway.
    repair: bool = False  # Rows that would be reported get new values instead.

    def run(self, read_rows: bool = True) -> NewRows:
        beyond = self.check_range()
        tied = self.embeddings.output is None
        inputs = self.uses["target"] | self.uses["input"] if tied else self.uses["input"]
        tables = [
            (self.embeddings.input, self.model.get_input_embeddings(), inputs),
            (self.embeddings.output, self.model.get_output_embeddings(), self.uses["target"]),
        ]
        found = [self.check_rows(*each) if read_rows else [] for each in tables]
        new_input, new_output = (tuple(sorted({*self.added, *beyond, *ids})) for ids in found)
        return NewRows(new_input, () if tied else new_output)

    def check_range(self) -> list[int]:
        """On a GPU, an id beyond the table is a device-side assert that names nothing."""
        ids, repairable = self.uses["last"] | self.uses["input"], []
        for index, place in (self.uses["target"] | ids).items():
            table = self.embeddings.input
            if index < table.rows and index in self.uses["target"]:
                table = self.embeddings.output or table
            if index < table.rows or index in self.added:
                continue
            is_token = index < len(self.vocabulary.spelling)
            if is_token and self.repair:
                repairable.append(index)
                continue
            name = self.vocabulary.name(index)
            what = f"the token {name!r} has id {index}" if is_token else f"the id {index} is no token"
            self.findings.error(
                "id-out-of-range" if index in ids else "label-out-of-range",
                place,
                f"{what}, and the model has only {table.rows} embeddings. "
                "On a GPU this is the assert `srcIndex < srcSelectDimSize`.",
                f"Tokens were added without a resize, or this is another model's tokenizer. {self.remedy}"
                if is_token
                else "Tokenise the data with this model's tokenizer.",
                token=name,
            )
        return repairable

    def check_rows(self, table: Table | None, module: Any, used: dict[int, Place]) -> list[int]:
        if table is None:
            return []
        try:
            untrained = find_untrained(table)
        except UnreadableTableError as error:
            message = f"{error}, so its rows were not checked."
            self.findings.warn(
                "rows-not-checked", Place(table.name), message, "Pass the loaded model to check_samples."
            )
            return []
        is_input = table is self.embeddings.input
        # As a target only, a row of zeros is a logit of zero, from which it learns.
        zero = [index for index in used if index in untrained.near_zero and index not in self.added]
        explosive = {index for index in zero if is_input and index in self.uses["input"]}
        stuck = [index for index in zero if index in explosive or not trains(module, index)]
        ids = stuck + [index for index in used if index in untrained.twins and index not in self.added]
        if self.repair:
            return ids
        for index in sorted(ids, key=lambda index: self.vocabulary.name(index) not in self.vocabulary.controls):
            self.report(index, used[index], table, untrained, index in explosive, not trains(module, index))
        return []

    def report(self, index: int, place: Place, table: Table, found: Untrained, explodes: bool, frozen: bool) -> None:
        name = self.vocabulary.name(index)
        if index in found.near_zero:
            code, fault = "zero-row", f"is near zero ({found.near_zero[index]:.1e} of the median norm)."
        else:
            twin, distance = found.twins[index]
            other = self.vocabulary.name(twin)
            code, fault = "duplicate-row", f"nearly equals that of {other!r} ({distance:.1e} of the usual distance)."
        message = f"the row of {name!r} (id {index}) in {table.name} {fault} It was never trained."
        if explodes:
            message += " Normalising it magnifies its gradient: expect an exploding gradient norm, or NaN."
        message += " It is frozen, so this run cannot train it." if frozen else " It is not frozen."
        # A rare word with a poor row spoils the samples that have it, but a control token is in all of them.
        is_ruinous = explodes or (frozen and name in self.vocabulary.controls)
        (self.findings.error if is_ruinous else self.findings.warn)(code, place, message, self.remedy, token=name)


def check_positions(model: Any, longest: int, place: Place, findings: Findings) -> None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions and 0 < positions < longest and has_position_table(model, positions):
        message = f"a sample has {longest} tokens, but the model has only {positions} positions."
        findings.error("position-out-of-range", place, message, f"Set max_length to at most {positions}.")


def has_position_table(model: Any, positions: int) -> bool:
    """Look for an embedding, or a fixed table of sines, with a row for each position. OPT's has two rows more."""
    architecture = model.config.get_text_config()
    if any(getattr(architecture, name, None) for name in ("rope_parameters", "rope_theta")):
        return False
    of_tokens = set(model.get_input_embeddings().modules())
    for module in model.modules():
        if module not in of_tokens and not hasattr(module, "make_weights"):  # With that, XGLM's table grows.
            held = (*module.buffers(recurse=False), *vars(module).values())
            sizes = [len(each) for each in held if isinstance(each, torch.Tensor) and each.dim() == 2]
            if any(0 <= size - positions <= 2 for size in (*sizes, getattr(module, "num_embeddings", -1))):
                return True
    return False
