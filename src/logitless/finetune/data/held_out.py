"""Choose the samples to evaluate on, so that none of them is also trained on."""

import dataclasses
import hashlib
from array import array

import numpy as np

from logitless.finetune.data.samples import Sample
from logitless.finetune.errors import InputError

DEFAULT_EVAL_FRACTION = 0.05
DEFAULT_EVAL_LIMIT = 500
# With fewer documents than this, one of them is too large a share to hold out whole.
FEWEST_DOCUMENTS_TO_SPLIT = 20


@dataclasses.dataclass(frozen=True)
class Split:
    """Masks of shape [samples]. A sample in neither was drawn for evaluation, but has a copy that is trained on."""

    train: np.ndarray
    eval: np.ndarray


class Index:
    """Three numbers for each sample: a hash of its tokens, its document, and the least part that can be held out."""

    def __init__(self) -> None:
        self.digests, self.documents, self.parts = array("Q"), array("q"), array("q")
        self.document_count = 0

    def add(self, samples: list[Sample], is_chat: bool) -> None:
        """Add a document's samples. Those of a chat share its history, so they are one part."""
        first = self.parts[-1] + 1 if self.parts else 0
        self.digests.extend(map(digest_of, samples))
        self.documents.extend([self.document_count] * len(samples))
        self.parts.extend([first] * len(samples) if is_chat else range(first, first + len(samples)))
        self.document_count += bool(samples)

    def add_pair(self, samples: list[Sample]) -> None:
        """Add a preference pair as one entry. It stands for its prompt, of which none may be on both sides."""
        self.add([samples[0].take(slice(samples[0].first_target))], is_chat=True)


def digest_of(sample: Sample) -> int:
    ids = np.ascontiguousarray(sample.input_ids, np.int32)
    return int.from_bytes(hashlib.blake2b(ids.data, digest_size=8).digest(), "little")


def hold_out_of_each(
    indices: list[Index], wanted: list[bool], fraction: float | None, seed: int
) -> tuple[list[Split], np.ndarray]:
    """Hold out a share of each source for which that is `wanted`, so that the small ones are evaluated too.

    Also return the digests of all that is trained on.
    """
    splits = []
    for index, is_wanted in zip(indices, wanted, strict=True):
        is_too_small = len(indices) > 1 and count_of(np.asarray(index.parts)) < 2
        splits.append(hold_out(index, fraction if is_wanted and not is_too_small else 0, seed))
    digests = [np.asarray(index.digests) for index in indices]
    trained = np.concatenate([its[split.train] for its, split in zip(digests, splits, strict=True)])
    pairs = zip(digests, splits, strict=True)
    return [Split(split.train, split.eval & ~np.isin(its, trained)) for its, split in pairs], trained


def hold_out(index: Index, fraction: float | None, seed: int) -> Split:
    """Hold out whole documents if there are enough: the rest of a file gives away much of a window cut from it."""
    digests, documents, parts = (np.asarray(each) for each in (index.digests, index.documents, index.parts))
    split = draw(digests, documents if count_of(documents) >= FEWEST_DOCUMENTS_TO_SPLIT else parts, fraction, seed)
    if 2 * np.count_nonzero(split.eval) >= np.count_nonzero(~split.train):
        return split
    # Most of the data is repeated, so the draw is among what is distinct, and copies go the same way.
    documents, parts = (with_copies_joined(digests, groups) for groups in (documents, parts))
    if count_of(parts) == 1:
        return split
    split = draw(digests, documents if count_of(documents) >= FEWEST_DOCUMENTS_TO_SPLIT else parts, fraction, seed)
    return split if split.eval.any() else draw(digests, parts, fraction, seed)


def draw(digests: np.ndarray, groups: np.ndarray, fraction: float | None, seed: int) -> Split:
    """Draw whole groups. `groups` is [samples], numbered from 0 with no gaps."""
    total = count_of(groups)
    is_held = np.isin(groups, np.random.default_rng(seed).choice(total, eval_count(total, fraction), replace=False))
    is_new = is_held.copy()
    is_new[is_held] = ~np.isin(digests[is_held], digests[~is_held])
    return Split(~is_held, is_new)


def with_copies_joined(digests: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Renumber consecutive groups so that those with the same samples have one number."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    return np.unique(np.add.reduceat(digests, starts), return_inverse=True)[1][groups]


def count_of(groups: np.ndarray) -> int:
    return int(groups.max(initial=-1)) + 1


def eval_count(total: int, fraction: float | None) -> int:
    if fraction and total == 1:
        raise InputError(
            f"eval_fraction is {fraction}, but the data has only one sample or chat. Add data, or set it to 0."
        )
    if fraction == 0 or total < 2:
        return 0
    wanted = min(DEFAULT_EVAL_FRACTION * total, DEFAULT_EVAL_LIMIT) if fraction is None else fraction * total
    return min(max(round(wanted), 1), total - 1)
