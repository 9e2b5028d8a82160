import statistics
from dataclasses import replace

import pytest
import torch

from logitless.bench.head.cases import CASES
from logitless.bench.head.contenders import stock_loss
from logitless.bench.head.run import Job, plan, run_jobs
from logitless.bench.head.shapes import NAMED, Shape
from logitless.bench.memory import with_peak_bytes
from logitless.bench.timing import round_order

CPU = torch.device("cpu")
SHAPE = Shape(64, 16, 512)


def rows_of(case, **contenders):
    job = Job(replace(CASES[case], contenders=contenders), SHAPE, torch.float32, tuple(contenders), rounds=3)
    (result,) = run_jobs([job], CPU)
    return {row.contender: row for row in result.rows}


def just(loss):
    return lambda inputs: {"": loss}


def raising(error):
    def fail(*args):
        raise error

    return fail


def test_a_right_contender_gets_time_memory_and_errors():
    rows = rows_of("train", stock=just(stock_loss))
    row = rows["stock"]
    assert len(row.samples_ms) == 3
    assert row.ms == statistics.median(row.samples_ms)
    assert row.floor_ratio == row.ms / rows["floor"].ms
    assert row.peak_mib - row.scratch_mib == pytest.approx((64 + 512) * 16 * 4 / 2**20)
    assert row.scratch_mib > 64 * 512 * 4 / 2**20
    assert set(row.errors) == {"loss", "dX", "dW"}
    assert max(row.errors.values()) < 1e-5


@pytest.mark.parametrize(
    ("case", "expected"),
    [("train", (True, True, True)), ("frozen", (True, True, False)), ("eval", (False, False, False))],
)
def test_only_the_gradients_of_the_case_are_asked_for(case, expected):
    seen = set()

    def spy(hidden, weight, target):
        seen.add((torch.is_grad_enabled(), hidden.requires_grad, weight.requires_grad))
        return stock_loss(hidden, weight, target)

    assert rows_of(case, spy=just(spy))["spy"].problem is None
    assert seen == {expected}


def test_the_fp16_case_scales_the_loss_and_unscales_the_errors():
    upstream = set()

    def spy(hidden, weight, target):
        loss = stock_loss(hidden, weight, target)
        loss.register_hook(lambda gradient: upstream.add(gradient.item()))
        return loss

    assert max(rows_of("fp16", spy=just(spy))["spy"].errors.values()) < 1e-5
    assert upstream == {2.0**14}


@pytest.mark.parametrize(
    ("contender", "reason"),
    [
        (raising(ModuleNotFoundError(name="absent")), "absent is not installed"),
        (just(raising(torch.OutOfMemoryError())), "out of memory"),
        (just(raising(RuntimeError("no\nkernel"))), "RuntimeError: no kernel"),
        (just(lambda x, w, y: stock_loss(x, w.detach() + 0 * w, y)), "the relative error of dW is 1.0e+00"),
        (just(lambda x, w, y: stock_loss(x, w, y) + float("nan")), "the relative error of loss is nan"),
    ],
)
def test_a_bad_contender_is_not_timed_and_the_others_are(contender, reason):
    rows = rows_of("train", bad=contender, good=just(stock_loss))
    assert reason in rows["bad"].problem
    assert rows["bad"].ms is None
    assert rows["bad"].samples_ms == []
    assert rows["good"].ms > 0


def test_a_contender_that_fails_during_timing_has_no_time():
    calls = iter(range(4))

    def tiring(hidden, weight, target):
        if next(calls, None) is None:
            raise torch.OutOfMemoryError
        return stock_loss(hidden, weight, target)

    rows = rows_of("train", tiring=just(tiring), good=just(stock_loss))
    assert (rows["tiring"].ms, rows["tiring"].problem) == (None, "out of memory")
    assert len(rows["good"].samples_ms) == 3


def test_cases_on_the_same_inputs_share_a_reference():
    references = []

    def counted(inputs):
        references.append(CASES["train"].reference(inputs))
        return references[-1]

    jobs = plan(CPU, shapes=["8x8x32"], contenders=["eager"], rounds=1)
    results = list(run_jobs([replace(job, case=replace(job.case, reference=counted)) for job in jobs], CPU))
    assert [result.case for result in results] == ["train", "frozen", "eval", "ignored"]
    assert not any(row.problem for result in results for row in result.rows)
    assert len(references) == 2


def test_inputs_that_do_not_fit_cost_only_their_own_case():
    first, second = plan(CPU, cases=["train", "eval"], shapes=["8x8x32"], contenders=["eager"], rounds=1)
    first = replace(first, case=replace(first.case, inputs=raising(torch.OutOfMemoryError())))
    failed, passed = run_jobs([first, second], CPU)
    assert "out of memory" in failed.rows[0].problem
    assert passed.rows[1].ms > 0


def test_the_default_gpu_plan():
    jobs = plan(torch.device("cuda"))
    scores = ("sft", "entropy", "log-probs", "log-probs-frozen", "divergence")
    each_shape = ("train", "frozen", "eval", "tight", *scores, "ignored", "fp16")
    long_a = [("scaling", Shape(tokens, 4096, 128256)) for tokens in (16384, 131072, 163840)]
    expected = [(case, shape) for shape in NAMED.values() for case in each_shape]
    assert [(job.case.name, job.shape) for job in jobs] == [*expected, ("small", Shape(1024, 4096, 128256)), *long_a]
    assert all(job.dtype == (torch.float16 if job.case.name == "fp16" else torch.bfloat16) for job in jobs)
    assert {"logitless", "compile", "liger", "liger-best"} <= set(jobs[0].contenders)
    assert jobs[-1].contenders == ("logitless",)


def test_rounds_vary_who_goes_first_and_who_follows_whom():
    orders = ["".join(round_order("abcd", index)) for index in range(5)]
    assert all(sorted(order) == list("abcd") for order in orders)
    assert {order[0] for order in orders} == set("abcd")
    assert {order[order.index("b") - 1] for order in orders} == {"a", "c"}


def test_peak_counts_what_is_held_at_once():
    def call():
        for _ in range(3):
            torch.empty(1000, dtype=torch.uint8)
        return torch.empty(300, dtype=torch.uint8), torch.empty(400, dtype=torch.uint8)

    assert with_peak_bytes(call, CPU)[1] == 1000
