"""Which tokens the samples use, and where each is first used. The checks of the embeddings need no more."""

import numpy as np

from logitless.finetune.data.formats.tokens import ID_LIMIT
from logitless.finetune.data.samples import Sample
from logitless.finetune.findings import Place
from logitless.ops.checks import IGNORE_INDEX

# A sample's last token predicts nothing, so its input row has to exist but takes no gradient.
ROLES = ("input", "last", "target")
Uses = dict[str, dict[int, Place]]


class Usage:
    def __init__(self) -> None:
        self.first: Uses = {role: {} for role in ROLES}
        self.unseen = {role: np.ones(ID_LIMIT, bool) for role in ROLES}
        self.longest = 0

    def add(self, sample: Sample, place: Place) -> None:
        self.longest = max(self.longest, len(sample))
        parts = (sample.input_ids[:-1], sample.input_ids[-1:], sample.labels[sample.labels != IGNORE_INDEX])
        for role, ids in zip(ROLES, parts, strict=True):
            fresh = ids[self.unseen[role].take(ids)]
            if len(fresh):
                self.unseen[role][fresh] = False
                self.first[role].update(dict.fromkeys(fresh.tolist(), place))
