import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from logitless.finetune.data.samples import Sample, cut_oldest, cut_outer_ends, split_into_windows
from logitless.ops.checks import IGNORE_INDEX

seeded = settings(derandomize=True, deadline=None, max_examples=200)
lengths = st.integers(0, 20)


def targets(sample):
    return sample.labels[sample.labels != IGNORE_INDEX].tolist()


@seeded
@given(length=st.integers(0, 60), max_length=st.integers(2, 20))
def test_windows_train_every_target_once(length, max_length):
    windows = split_into_windows(Sample.trained_from(np.arange(length), 1), max_length)
    assert [target for window in windows for target in targets(window)] == list(range(1, length))
    assert all(2 <= len(window) <= max_length for window in windows)


@seeded
@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 5), st.integers(2, 24), st.integers(0, 1))
def test_an_answer_is_kept_whole_or_not_at_all(context, answer, tail, max_length, head):
    ids = np.arange(head + context + answer + tail)
    sample = Sample.of(ids, np.array([False] * (head + context) + [True] * answer + [False] * tail))
    kept = cut_oldest(sample, max_length, head)
    assert (kept is None) == (head + 1 + answer > max_length)
    if kept is not None:
        assert len(kept) == min(max_length, len(sample) - tail) and targets(kept) == targets(sample)
        assert kept.input_ids[:head].tolist() == [0] * head


@seeded
@given(lengths, lengths, lengths, lengths, st.integers(2, 60), st.booleans())
def test_infill_loses_only_its_outer_ends(lead, prefix, suffix, middle, max_length, suffix_first):
    lead, prefix, suffix, middle = (
        [*range(base, base + n)] for base, n in ((100, lead), (200, prefix), (300, suffix), (400, middle + 1))
    )
    ids = [0, *lead, 1, 2, *suffix, 3, *prefix] if suffix_first else [0, *lead, 1, *prefix, 2, *suffix, 3]
    sample = Sample.trained_from(np.array(ids + middle), len(ids))
    kept = cut_outer_ends(sample, [ids.index(marker) for marker in (1, 2, 3)], max_length, head=1)
    assert (kept is None) == (4 + len(middle) > max_length)
    if kept is not None:
        marks, others, before, after = ([n for n in kept.input_ids.tolist() if n // 100 == part] for part in range(4))
        assert len(kept) == min(max_length, len(sample)) and targets(kept) == middle and marks == [0, 1, 2, 3]
        assert before == prefix[len(prefix) - len(before) :] and after == suffix[: len(after)]
        assert not others or (before, after) == (prefix, suffix)
        assert before == prefix or after == suffix or abs(len(before) - len(after)) <= 1
