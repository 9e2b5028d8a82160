"""Variable-length attention in plain torch. tests/gpu/test_unpad.py holds the flash kernel to the same reference."""

import pytest
import torch

from logitless.compat.attention import flash_varlen
from logitless.ops.layers.attention import AttentionOptions, varlen_attention
from logitless.ops.layers.attention.sequences import take_rows
from tests.ops.attention_reference import inputs, largest_error, sequences

ROWS = {
    "one": ([7], None),
    "ragged": ([5, 1, 17, 6, 8, 1], None),
    "single tokens": ([1, 1, 1], None),
    "shared": ([13, 3, 4, 1, 7, 8], [0, 12, 9, 13, 2, 1]),
}
OPTIONS = {
    "plain": AttentionOptions(),
    "scale": AttentionOptions(scale=0.7),
    "window": AttentionOptions(window=4),
    "window of one": AttentionOptions(window=1),
    "soft-cap": AttentionOptions(softcap=0.8, window=6),
    "eager": AttentionOptions(eager=True),
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("rows", ROWS.values(), ids=ROWS)
def test_the_output_and_gradients_are_those_of_each_sequence_alone(rows, options):
    rows = sequences(*rows)
    assert largest_error(rows, options, inputs(rows)) < 1e-5


@pytest.mark.parametrize("changes", [{"key_heads": 1}, {"key_heads": 4}, {"value_size": 5}, {"sinks": True}], ids=str)
def test_heads_sizes_and_sinks(changes):
    rows = sequences(*ROWS["shared"])
    assert largest_error(rows, AttentionOptions(window=9), inputs(rows, **changes)) < 1e-5


def test_one_long_sequence_does_not_pad_the_short_ones():
    blocks, _ = sequences([1000, *[3, 4] * 50]).blocks
    assert sorted(block.queries.shape for block in blocks) == [(1, 1000), (100, 4)]


@pytest.mark.parametrize("eager", [False, True])
def test_dropout_drops_weights_and_keeps_their_mean(eager):
    rows = sequences([40, 60])
    query, key, value = inputs(rows)
    torch.manual_seed(0)
    sums = varlen_attention(query, key, torch.ones_like(value), rows, AttentionOptions(dropout=0.5, eager=eager))
    assert sums.std() > 0.1 and abs(sums.mean() - 1) < 0.05


def test_autocast_sets_the_dtype_as_it_does_for_sdpa():
    rows = sequences(*ROWS["shared"])
    query, key, value = inputs(rows)
    with torch.autocast("cpu", torch.bfloat16):
        assert varlen_attention(query, key, value.bfloat16(), rows, AttentionOptions()).dtype == torch.bfloat16


def test_a_repeated_row_gets_every_gradient_and_padding_gets_none():
    rows = torch.ones(3, 2, 2, requires_grad=True)
    take_rows(rows, torch.tensor([[0, 0, 2], [0, 1, 2]]), padding=2).sum().backward()
    assert rows.grad[:, 0, 0].tolist() == [3, 1, 0]


def test_this_torch_has_the_flash_kernel_under_the_expected_signature():
    assert flash_varlen is not None
