"""Schedules: each gives the same result, and the chosen one fits."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import logitless
from logitless.ops.head import plan
from logitless.ops.head.plan import Budget, Size, TilePass
from logitless.ops.head.routes import load_route
from logitless.ops.head.routes.route import padded
from tests.ops import reference
from tests.ops.memory import MIB, peak_bytes
from tests.ops.setups import DEVICE, TORCH, watched_plans

SCHEDULES = {
    "token_chunks": [TilePass(5, 150, True, True, fp32=False)],
    "wide_token_chunks": [TilePass(2, 150, True, True, fp32=True)],
    "vocabulary_blocks": [TilePass(5, 150, True, False), TilePass(9, 64, False, True)],
    "borrowed_block": [TilePass(5, 150, True, True, borrow=64), TilePass(9, 48, False, True, start=64)],
    "stages": [
        TilePass(9, 150, True, False),
        TilePass(9, 32, False, True, stop=64, borrow=64),
        TilePass(5, 24, False, True, start=64),
    ],
    "ragged_blocks": [TilePass(9, 150, True, False), TilePass(4, 37, False, True, fp32=True)],
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_schedules_agree(setup, schedule):
    with watched_plans(lambda *_: schedule):
        setup.check(setup.inputs(bias=True), label_smoothing=0.1, class_weight=torch.linspace(1, 2, 150).to(DEVICE))


def test_both_gradients_from_vocabulary_blocks(setup):
    hidden, weight, target, bias = setup.inputs(bias=True)
    want = setup.check([hidden, weight, target, bias], softcap=5.0)
    loss = logitless.linear_cross_entropy(hidden, weight, target, bias, softcap=5.0)
    loss.backward(retain_graph=True)
    with watched_plans(lambda *_: [TilePass(4, 56, True, True)]) as ran:
        got = torch.autograd.grad(loss, (hidden, weight, bias))
    assert len(ran) == 1
    reference.assert_matches([loss, *got], want, setup.dtype)


@pytest.mark.parametrize("chunks", [1, 8, 16, 256])
def test_bf16_rounding_does_not_build_up_over_chunks(chunks, monkeypatch):
    # As for a real head, whose gradient is too large to be added up in fp32 without need.
    monkeypatch.setattr(plan, "SPLIT_K_ENTRIES", 0)
    monkeypatch.setattr(plan._Planner, "fits", lambda self, tiling: tiling.rows <= 2048 // chunks)
    with TORCH[2].active() as setup, watched_plans() as ran:
        setup.check(setup.inputs(2048, 32, 64, ignored=0), torch.tensor(0.3))
    assert [(2048 // tiling.rows, tiling.fp32) for _, tiling in ran] == [(chunks, chunks > 8)]


@pytest.mark.parametrize("setup", TORCH[1:], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_scratch_bytes_caps_the_memory(setup, reduction):
    tensors = hidden, weight, _ = setup.inputs(1024, 256, 8000)[:3]
    options, got = {"reduction": reduction, "softcap": 20.0}, []
    want = reference.evaluate(reference.linear_cross_entropy, [*map(reference.exact, tensors)], **options)

    def run():
        got.append(reference.evaluate(logitless.linear_cross_entropy, tensors, **options))

    for limit in (3 * MIB, 6 * MIB, 20 * MIB):
        options["scratch_bytes"] = limit
        with setup.active():
            assert 0 < peak_bytes(run) - hidden.nbytes - weight.nbytes <= limit
        reference.assert_matches(got.pop(), want, setup.dtype)


@pytest.mark.parametrize("setup", TORCH[1:3], ids=str)
def test_too_little_scratch_is_refused_with_an_amount_that_works(setup):
    tensors = setup.inputs(bias=True)
    with setup.active():
        with pytest.raises(ValueError, match="scratch_bytes=100 is too small") as refusal:
            logitless.linear_cross_entropy(*tensors, scratch_bytes=100)
        setup.check(tensors, scratch_bytes=int(re.search(r"(\d+) would do", str(refusal.value))[1]))


def llama_plan(tokens, budget):
    pytest.importorskip("triton")
    size = Size(
        tokens,
        vocab=128256,
        hidden_size=4096,
        item=2,
        copied=0,
        columns_16bit=4096,
        fewest_16bit=4096,
        lendable=8192,
        scaled=False,
        stats=1,
        native=True,
    )
    return plan.plan(size, load_route("hopper", torch.bfloat16), budget, inputs=True, weights=True)


@pytest.mark.parametrize("tokens, fp32", [(1024, False), (16384, False), (163840, True)])
def test_the_default_takes_three_matmuls_and_fp32_only_for_many_chunks(tokens, fp32):
    (tiling,) = llama_plan(tokens, Budget(1024 * MIB, strict=False))
    assert tiling.fp32 == fp32 and tiling.rows * tiling.columns * 2 <= 1024 * MIB


def test_a_cap_without_room_for_fp32_goes_by_vocabulary_blocks():
    first, second, *_ = llama_plan(163840, Budget(512 * MIB, strict=True))
    assert (first.inputs, first.borrow, second.inputs, second.weights, second.start) == (True, 0, False, True, 0)
    assert second.columns < 128256


def test_a_tight_cap_borrows_the_gradients_memory_and_recomputes_only_that_part():
    first, second, *_ = llama_plan(16384, Budget(125 * MIB, strict=True))
    assert (first.rows, first.borrow, second.start) == (2048, 64000, 64000)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 200_000),
    st.integers(1, 300_000),
    st.integers(1, 1024),
    st.integers(1, 2000),
    st.booleans(),
    st.booleans(),
)
def test_any_schedule_writes_each_gradient_once_and_borrows_only_what_is_unwritten(
    tokens, vocab, eighths, mebibytes, inputs, compute_stats
):
    hidden_size = 8 * eighths
    size = Size(
        tokens,
        vocab,
        hidden_size,
        2,
        0,
        hidden_size,
        hidden_size,
        2 * hidden_size,
        scaled=False,
        stats=compute_stats,
        native=True,
    )
    budget = Budget(mebibytes * MIB + 2 * plan.TOKEN_BYTES * tokens + 64 * vocab, strict=True)
    schedule = plan.plan(size, load_route("torch", torch.bfloat16), budget, inputs=inputs, weights=True)
    assert sum(tiling.inputs for tiling in schedule) == inputs
    assert not compute_stats or schedule[0].columns == vocab
    written = 0
    for tiling in schedule:
        if tiling.weights:
            assert tiling.start == written
            written = (tiling.stop or vocab) if tiling.borrow is None else tiling.borrow
            assert tiling.fp32 or written == tiling.start or tokens <= plan.MAX_16BIT_CHUNKS * tiling.rows
        if tiling.borrow is not None:
            assert tiling.rows * padded(tiling.columns) <= (vocab - tiling.borrow) * hidden_size
    assert written == vocab
