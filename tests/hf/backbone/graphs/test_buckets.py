import random

import pytest
import torch

from logitless.hf.backbone.graphs import buckets
from tests.hf.backbone.batches import packed, padded
from tests.hf.backbone.graphs.steps import DEVICE, Twins, rows


def test_sizes_are_few_and_waste_little(monkeypatch):
    monkeypatch.undo()
    sizes = {count: buckets.round_up(count) for count in range(1, 16385)}
    assert len(set(sizes.values())) == 40
    assert all(0 <= size - count < max(128, count / 8) for count, size in sizes.items())


def test_batches_of_any_lengths_share_a_few_recordings():
    twins, rng = Twins(), random.Random(0)
    for seed in range(12):
        twins.assert_replays(rows(*(rng.randint(2, 15) for _ in range(rng.randint(1, 3))), seed=seed))
    assert twins.report.recorded_sizes == [16, 32]


def test_a_full_bucket_and_more_rows_than_it_has_room_for():
    twins = Twins()
    for lengths in ((8, 8), (16,), (3,) * 7, (3,) * 8):
        twins.assert_replays(rows(*lengths))
    assert twins.report.recorded_sizes == [16, 32, 32]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"family": "mistral", "sliding_window": 5},
        {
            "family": "gemma2",
            "layers": 2,
            "sliding_window": 5,
            "attn_implementation": "eager",
            "attn_logit_softcapping": 2.0,
        },
    ],
    ids=["plain", "window", "soft-cap"],
)
def test_shared_prompts_and_padding_on_both_sides(options):
    twins = Twins(**options)
    twins.assert_replays(padded(device=DEVICE))
    twins.assert_replays(padded("abcdefghijkl", "abcdefghxy..", "abcdefghizw.", "..abcdefgh..", device=DEVICE))
    assert twins.report.tokens_computed < 0.6 * twins.report.tokens_given


def test_packed_rows():
    twins = Twins()
    for row in ("abcde fgh ijklmn", "ab cdefghi jk lm"):
        twins.assert_replays(packed(row, device=DEVICE))
    assert twins.report.recorded_sizes == [16]


def test_a_large_rectangle_has_a_recording_of_its_own(monkeypatch):
    monkeypatch.setattr(buckets, "LEAST_RECTANGLE", 32)
    twins = Twins()
    for seed, lengths in enumerate([(16, 16), (16, 16), (8,) * 4, (20, 12)]):
        twins.assert_replays(rows(*lengths, seed=seed))
    assert twins.report.recorded_sizes == [32] * 3


def test_a_long_row_gets_no_mask_over_all_of_it(monkeypatch):
    monkeypatch.setattr(buckets, "MOST_MASKED", 16 * 16)
    twins = Twins()
    twins.assert_eager("from 32 tokens on, attention has no variable-length kernel", rows(20, 4))
    twins.assert_replays(rows(9, 4))


def test_a_batch_without_targets_has_zero_gradients():
    twins, inputs = Twins(), rows(9, 4)
    twins.patched.zero_grad()
    twins.patched(**inputs | {"labels": torch.full_like(inputs["labels"], -100)}, num_items_in_batch=3).loss.backward()
    assert twins.report.replayed_calls == 1 and not any(each.grad.any() for each in twins.patched.parameters())
