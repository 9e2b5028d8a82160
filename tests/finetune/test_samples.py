from hypothesis import given, settings
from hypothesis import strategies as st

from logitless.finetune.samples import IGNORE, Sample, cut_to_length, split_into_windows


def targets(sample):
    return [label for label in sample.labels if label != IGNORE]


@settings(derandomize=True, deadline=None)
@given(length=st.integers(0, 60), max_length=st.integers(2, 20))
def test_windows_train_every_target_once(length, max_length):
    windows = split_into_windows(Sample.of(list(range(length)), [True] * length), max_length)
    assert [target for window in windows for target in targets(window)] == list(range(1, length))
    assert all(2 <= len(window) <= max_length for window in windows)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 5), st.integers(2, 24), st.sampled_from([0, None]))
def test_a_cut_takes_context_before_targets(context, answer, tail, max_length, bos_id):
    sample = Sample.of(list(range(context + answer + tail)), [False] * context + [True] * answer + [False] * tail)
    kept = cut_to_length(sample, max_length, bos_id)
    room = max_length - min(context, max(1, max_length // 4))
    assert len(kept) <= max_length
    assert targets(kept) == targets(sample)[:room]
    assert bos_id is None or kept.input_ids[0] == bos_id
