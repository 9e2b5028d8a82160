import itertools

import numpy as np
import pytest

from logitless.finetune.checks.batch_tokens import most_tokens, read_sizes
from logitless.finetune.data import store
from logitless.finetune.data.samples import Sample
from logitless.finetune.tasks.sft import Collator
from logitless.hf.backbone import unpad
from logitless.hf.backbone.batch import read_batch
from logitless.hf.backbone.graphs import buckets


def sizes_of(rows, file):
    with store.writing(file) as writer:
        for row in rows:
            writer.add([store.Stored(Sample.trained_from(np.array(ids, np.int32), 1), "", 0) for ids in row])
    return read_sizes(file, has_pairs=bool(rows) and len(rows[0]) == 2)


def computed(rows, has_graphs):
    """Return the most that an eager or a replayed call computes of these rows, and their real tokens."""
    inputs = Collator(0)([{"input_ids": ids, "labels": [-100] * len(ids)} for row in rows for ids in row])
    batch = read_batch(inputs, inputs["labels"], -100)
    count = len(batch.plan().sources)
    if batch.real.all() and count > (1 - unpad.LEAST_SAVED) * batch.real.size:
        count = batch.real.size
    return max(count, len(buckets.plan_for(batch).sources) * has_graphs), batch.real.sum()


def random_rows(rng, sides):
    """Openings and prompts lie on both sides of each threshold for sharing. Some samples have one length."""
    opening, prompt = (rng.choice([0, 1, 4, 12, 40]) for _ in range(2))
    vocabulary, width = rng.choice([2, 1000]), rng.choice([0, 0, 100])

    def draw(count):
        return rng.integers(1, vocabulary + 1, count).tolist()

    common = draw(opening)
    prompts = [common + draw(rng.integers(prompt + 1)) for _ in range(rng.integers(1, 6))]
    return [[ids + draw(width - len(ids) if width else rng.integers(1, 60)) for _ in range(sides)] for ids in prompts]


@pytest.mark.parametrize("sides", [1, 2])
def test_no_batch_computes_more_than_the_bound(tmp_path, monkeypatch, sides):
    monkeypatch.setattr(store, "TOKENS_PER_BLOCK", 100)
    rng, ratios = np.random.default_rng(sides), []
    for _ in range(150):
        rows, size = random_rows(rng, sides), int(rng.integers(1, 5))
        may_repeat, has_graphs = rng.random(2) < 0.5
        bound = most_tokens(sizes_of(rows, tmp_path / "rows"), size, may_repeat, has_graphs)
        choose = itertools.combinations_with_replacement if may_repeat else itertools.combinations
        batches = (batch for count in range(1, size + 1) for batch in choose(rows, count))
        most, real = np.max([computed(batch, has_graphs) for batch in batches], axis=0)
        assert most <= bound.computed <= bound.real == real
        ratios += [] if may_repeat else [most / bound.computed]
    assert np.median(ratios) == 1


@pytest.mark.parametrize(
    ("opening", "length", "has_graphs", "shares"),
    [
        (10, 100, False, False),
        (30, 100, False, True),
        (30, 100, True, False),
        (60, 100, True, True),
        (3000, 10000, True, True),
    ],
)
def test_an_opening_counts_once_where_sharing_it_is_sure_to_pay(tmp_path, opening, length, has_graphs, shares):
    sizes = sizes_of([[[1] * opening + [own] * (length - opening)] for own in (2, 3)], tmp_path / "rows")
    assert most_tokens(sizes, 2, False, has_graphs) == (2 * length - opening * shares, 2 * length)


def test_short_pairs_with_short_prompts_do_not_cost_the_long_ones_their_saving(tmp_path):
    shapes = [(1, 400, 100), (2, 400, 100), (3, 1, 50), (4, 1, 50)]
    rows = [[[token] * prompt + [own] * answer for own in (8, 9)] for token, prompt, answer in shapes]
    assert most_tokens(sizes_of(rows, tmp_path / "rows"), 2, False, False) == (1200, 2000)


def test_copies_are_found_across_blocks_and_no_rows_have_no_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "TOKENS_PER_BLOCK", 1)
    rows = [[[1, 2, 3]], [[1, 2]], [[1, 4, 3]], [[1, 2, 3]]]
    assert [sizes_of(rows[:count], tmp_path / "rows").has_copies for count in (3, 4)] == [False, True]
    assert most_tokens(sizes_of([], tmp_path / "rows"), 2, True, True) == (0, 0)
