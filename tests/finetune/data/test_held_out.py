import numpy as np
import pytest

from logitless.finetune.data.held_out import Index, hold_out
from logitless.finetune.data.samples import Sample
from tests.finetune.data.files import lines_of, rows_of, texts_in, write_files


def index_of(documents, is_chat=False):
    index = Index()
    for document in documents:
        index.add([Sample.trained_from(np.array([1, token], np.int32), 1) for token in document], is_chat)
    return index


def test_repeated_rows_are_held_out_with_all_their_copies(build):
    built = build(rows_of("a", 10) * 10, eval_fraction=None)
    trained, held = (texts_in(built, split) for split in ("train", "eval"))
    assert (len(trained), len(held)) == (90, 10) and not set(trained) & set(held)


def test_copies_of_one_row_leave_nothing_to_evaluate_on(build):
    built = build(rows_of("a", 1) * 4, eval_fraction=0.25)
    assert built.data.dataset("eval") is None and "as the training data has a copy" in built.notes


def test_no_held_out_sample_has_a_copy_in_training_and_no_distinct_sample_is_lost():
    rng = np.random.default_rng(0)
    for seed in range(300):
        kinds = rng.choice([2, 10, 100, 10_000])
        documents = [[0], [1], *(rng.integers(kinds, size=rng.integers(4)) for _ in range(rng.integers(60)))]
        split = hold_out(index_of(documents, is_chat=seed % 2), rng.choice([None, 0.3]), seed)
        tokens = np.concatenate(documents)
        trained, held = set(tokens[split.train]), set(tokens[split.eval])
        assert trained and not trained & held and trained | held == set(tokens)
        assert held or kinds < 10_000


def test_a_few_copies_leave_the_training_samples_as_they_would_be_without():
    distinct = hold_out(index_of([[number] for number in range(100)]), 0.1, 0)
    tokens = np.arange(100)
    tokens[np.flatnonzero(distinct.eval)[0]] = np.flatnonzero(distinct.train)[0]
    split = hold_out(index_of(tokens[:, None]), 0.1, 0)
    assert (split.train == distinct.train).all() and split.eval.sum() == 9


def test_a_chats_samples_stay_together_however_few_chats_there_are():
    split = hold_out(index_of(np.arange(12).reshape(3, 4), is_chat=True), None, 0)
    assert sorted(split.eval.reshape(3, 4).sum(1)) == [0, 0, 4]


@pytest.mark.parametrize(
    ("data", "eval_data", "count"),
    [("d/a.jsonl", "d/a.jsonl", "4 of the 4"), ("d", "d", "6 of the 6"), ("d/a.jsonl", "d", "4 of the 6")],
)
def test_evaluation_data_that_is_trained_on_is_a_warning(build, tmp_path, data, eval_data, count):
    write_files(tmp_path / "d", {"a.jsonl": lines_of("a", 4), "b.jsonl": lines_of("b")})
    (finding,) = build(tmp_path / data, eval_data=eval_data, eval_fraction=None).findings
    assert (finding.severity, finding.code) == ("warning", "eval-overlap") and finding.message.startswith(count)
