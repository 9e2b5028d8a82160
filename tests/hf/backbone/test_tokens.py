"""The token plan, held to its definition: two positions share a slot only if all that they see is the same."""

import itertools

import numpy as np
import pytest

from logitless.hf.backbone.tokens import plan_tokens


def plan_of(*rows, starts=None, share=True):
    """Letters are tokens and dots are padding."""
    ids = np.array([[ord(letter) for letter in row] for row in rows])
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    return plan_tokens(ids if share else None, positions, ids != ord("."), starts)


def split(values, lengths):
    return [each.tolist() for each in np.split(values, np.cumsum(lengths)[:-1])]


def test_the_example_of_the_docstring():
    plan = plan_of("abcd", "abe.", "abef")
    assert plan.slots.tolist() == [[0, 1, 2, 3], [0, 1, 4, 6], [0, 1, 4, 5]]
    assert split(plan.keys, plan.key_lengths) == [[0, 1, 2, 3], [0, 1, 4], [0, 1, 4, 5]]
    assert plan.query_lengths == [4, 1, 1]


@pytest.mark.parametrize(
    ("rows", "computed"),
    [
        (["abc", "de."], 5),
        (["..a", "bcd", ".e."], 5),
        (["abcx", "defg", "abcy"], 9),  # Rows that share need not be neighbours.
        (["ssaax", "ssbbx", "ssaay", "ssbby"], 10),  # A system prompt under two groups.
        (["abcd", "ab.."], 4),
        (["abcd", "abcd"], 4),
        ([".abc", "abc."], 6),  # The same tokens at other positions.
        (["..", "a.", "..", ".b"], 2),
        (["..", ".."], 1),
    ],
)
def test_each_distinct_token_is_computed_once(rows, computed):
    assert len(plan_of(*rows).sources) == computed


def test_without_ids_only_padding_is_skipped():
    plan = plan_of("abc", "ab.", share=False)
    assert plan.keys is None and plan.query_lengths == plan.key_lengths == [3, 2]


def test_a_common_first_token_is_not_worth_a_gather():
    plan = plan_of("s" + "a" * 99, "s" + "b" * 99)
    assert plan.keys is None and plan.sources.tolist() == list(range(200))


def test_the_highest_position_is_kept_even_if_it_is_padding():
    plan = plan_of("ab..", "c...")
    assert plan.sources.tolist() == [0, 1, 4, 3] and 3 not in plan.slots


def test_padding_at_position_zero_makes_one_row_and_not_hundreds():
    ids = np.concatenate([np.arange(1, 10_001), np.zeros(200, np.int64)])[None]
    positions = np.maximum(ids - 1, 0)
    plan = plan_tokens(ids, positions, np.ones_like(ids, bool), positions == 0)
    assert sorted(plan.query_lengths) == [1, 10_000] and plan.keys is None


@pytest.mark.parametrize("seed", range(100))
def test_every_token_sees_exactly_its_own_sequence(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 7), rng.integers(1, 10)
    ids, real = rng.integers(0, 2, shape), rng.random(shape) < rng.choice([0.0, 0.6, 0.9, 1.0])
    starts = rng.random(shape) < rng.choice([0.0, 0.3])
    index = np.arange(shape[1])
    positions = index - np.maximum.accumulate(np.where(starts, index, 0), axis=1) - rng.choice([0, 3])
    plan = plan_tokens(ids, positions, real, starts)

    tokens = list(zip(ids.ravel()[plan.sources], positions.ravel()[plan.sources], strict=True))
    keys = np.arange(len(tokens)) if plan.keys is None else plan.keys
    seen = []
    for whole, count in zip(split(keys, plan.key_lengths), plan.query_lengths, strict=True):
        assert count > 0 and whole[-count:] == list(range(len(seen), len(seen) + count))
        seen += [[tokens[slot] for slot in whole[: end + 1]] for end in range(len(whole) - count, len(whole))]
    assert len(seen) == len(tokens) and (plan.slots[~real] == len(tokens)).all()
    assert max(position for _, position in tokens) == positions.max()

    distinct, history = set(), []
    for row, column in itertools.product(*map(range, shape)):
        history = [] if column == 0 or (starts & real)[row, column] else history
        if real[row, column]:
            history = [*history, (ids[row, column], positions[row, column])]
            assert seen[plan.slots[row, column]] == history
            distinct.add(tuple(history))
    assert len(np.unique(plan.slots[real])) <= len(distinct) + real.sum() // 32
