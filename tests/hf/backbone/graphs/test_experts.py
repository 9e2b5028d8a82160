"""Graphs that hold the experts' kernels, whose routing changes from call to call."""

import pytest
import torch

import logitless
from logitless.hf.layers.experts.loading import quantize_experts
from tests.hf import tiny
from tests.hf.backbone.graphs.steps import checkpointed, rows
from tests.hf.layers import experts_models as models

pytestmark = [models.needs_stacked_experts, pytest.mark.usefixtures("kernels")]


@pytest.mark.parametrize("four_bits", [False, True])
def test_lora_on_experts_is_replayed(four_bits):
    stock, patched = (models.with_lora(checkpointed(models.model())) for _ in range(2))
    for each in (stock, patched) if four_bits and pytest.importorskip("bitsandbytes") else ():
        quantize_experts(each)
    report = logitless.patch(patched, layers=["experts"], graphs=True)
    for seed, lengths in enumerate([(5, 3), (9, 4), (3, 11)]):
        tiny.assert_same_step(stock, patched, rows(*lengths, seed=seed))
    assert report.replayed_calls == 2 and not report.layer_fallbacks, report.eager_calls
    if four_bits:  # The graph holds the address of the codes.
        weight = models.experts_of(patched).down_proj
        weight.codes, before = weight.codes.clone(), weight.codes
        before.copy_(torch.zeros_like(before))
        tiny.assert_same_step(stock, patched, rows(9, 4))


def test_4_bit_experts_that_stay_stock_run_eagerly_and_say_why():
    pytest.importorskip("bitsandbytes")
    stock, patched = (models.model() for _ in range(2))
    for each in (stock, patched):
        quantize_experts(each)
    report = logitless.patch(patched, layers=False, unpad=True, graphs=True)
    for lengths in [(5, 3), (9, 4)]:
        tiny.assert_same_step(stock, patched, rows(*lengths))
    assert not report.replayed_calls and "1 x 4-bit experts are not fused" in str(report), report.eager_calls
