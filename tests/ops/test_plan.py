"""Schedules: each gives the same result, and the chosen one fits."""

import gc
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

import logitless
from logitless.ops.head import plan
from logitless.ops.head.plan import Budget, Size, Sweep
from logitless.ops.head.routes import load_route
from logitless.ops.head.routes.route import padded
from tests.ops import reference
from tests.ops.setups import DEVICE, TORCH, watched_plans

MIB = 2**20
SCHEDULES = {
    "token_chunks": [Sweep(5, 150, True, True, wide=False)],
    "wide_token_chunks": [Sweep(2, 150, True, True, wide=True)],
    "vocabulary_blocks": [Sweep(5, 150, True, False), Sweep(9, 64, False, True)],
    "borrowed_block": [Sweep(5, 150, True, True, borrow=64), Sweep(9, 48, False, True, start=64)],
    "stages": [
        Sweep(9, 150, True, False),
        Sweep(9, 32, False, True, stop=64, borrow=64),
        Sweep(5, 24, False, True, start=64),
    ],
    "ragged_blocks": [Sweep(9, 150, True, False), Sweep(4, 37, False, True, wide=True)],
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
    with watched_plans(lambda *_: [Sweep(4, 56, True, True)]) as ran:
        got = torch.autograd.grad(loss, (hidden, weight, bias))
    assert len(ran) == 1
    reference.assert_matches([loss, *got], want, setup.dtype)


@pytest.mark.parametrize("chunks", [1, 8, 16, 256])
def test_bf16_rounding_does_not_build_up_over_chunks(chunks, monkeypatch):
    # As for a real head, whose gradient is too large to be added up in fp32 without need.
    monkeypatch.setattr(plan, "NARROW_ENTRIES", 0)
    monkeypatch.setattr(plan._Planner, "fits", lambda self, sweep: sweep.rows <= 2048 // chunks)
    with TORCH[2].active() as setup, watched_plans() as ran:
        setup.check(setup.inputs(2048, 32, 64, ignored=0), torch.tensor(0.3))
    assert [(2048 // sweep.rows, sweep.wide) for _, sweep in ran] == [(chunks, chunks > 8)]


def peak_bytes(function):
    if DEVICE.type == "cuda":
        function()  # the BLAS library takes its workspace once
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        function()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return changes.cumsum(0).max().item()


@pytest.mark.parametrize("setup", TORCH[1:], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("limit", [3 * MIB, 6 * MIB, 20 * MIB])
def test_scratch_bytes_caps_the_memory(setup, reduction, limit):
    hidden, weight, target, _ = setup.inputs(1024, 256, 8000)
    options = {"reduction": reduction, "scratch_bytes": limit, "softcap": 20.0}
    with setup.active():
        setup.check([hidden, weight, target], **options)
        peak = peak_bytes(
            lambda: reference.evaluate(logitless.linear_cross_entropy, [hidden, weight, target], **options)
        )
    assert 0 < peak - hidden.nbytes - weight.nbytes <= limit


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
        depth=4096,
        item=2,
        copied=0,
        narrow=4096,
        thinnest=4096,
        lendable=8192,
        scaled=False,
        stats=1,
        native=True,
    )
    return plan.plan(size, load_route("hopper", torch.bfloat16), budget, inputs=True, weights=True)


@pytest.mark.parametrize("tokens, wide", [(1024, False), (16384, False), (163840, True)])
def test_the_default_takes_three_products_and_fp32_only_for_many_chunks(tokens, wide):
    (sweep,) = llama_plan(tokens, Budget(1024 * MIB, strict=False))
    assert sweep.wide == wide and sweep.rows * sweep.columns * 2 <= 1024 * MIB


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
    tokens, vocab, eighths, mebibytes, inputs, measure
):
    depth = 8 * eighths
    size = Size(tokens, vocab, depth, 2, 0, depth, depth, 2 * depth, scaled=False, stats=measure, native=True)
    budget = Budget(mebibytes * MIB + 2 * plan.TOKEN_BYTES * tokens + 64 * vocab, strict=True)
    schedule = plan.plan(size, load_route("torch", torch.bfloat16), budget, inputs=inputs, weights=True)
    assert sum(sweep.inputs for sweep in schedule) == inputs
    assert not measure or schedule[0].columns == vocab
    written = 0
    for sweep in schedule:
        if sweep.weights:
            assert sweep.start == written
            written = (sweep.stop or vocab) if sweep.borrow is None else sweep.borrow
            assert sweep.wide or written == sweep.start or tokens <= plan.NARROW_CHUNKS * sweep.rows
        if sweep.borrow is not None:
            assert sweep.rows * padded(sweep.columns) <= (vocab - sweep.borrow) * depth
    assert written == vocab
