"""What only a real GPU can show. On a GPU, tests/ops also runs the real kernels."""

import pytest
import torch

import logitless
from logitless.kernels import hardware
from logitless.ops.head.routes import choose_route
from tests.ops import reference
from tests.ops.head.divergences import check as check_divergence
from tests.ops.head.divergences import inputs as divergence_inputs
from tests.ops.head.scores import DIFFERENTIABLE
from tests.ops.head.scores import check as check_scores
from tests.ops.head.scores import plain as plain_scores
from tests.ops.memory import MIB, peak_bytes
from tests.ops.setups import DEVICE, GENERAL, HOPPER, TORCH, watched_plans

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[HOPPER, *GENERAL, TORCH[2]], ids=str)
def setup(request):
    with request.param.active() as active:
        yield active
    torch.cuda.empty_cache()


def run(tensors, upstream=None, **options):
    return reference.evaluate(logitless.linear_cross_entropy, tensors, upstream, **options)


def test_the_route_is_chosen_automatically():
    chosen = [choose_route(DEVICE, dtype, 64).name for dtype in (torch.bfloat16, torch.float16, torch.float64)]
    assert chosen == ["hopper" if hardware.is_hopper(DEVICE) else "general", "general", "torch"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "none"},
        {"softcap": 30.0, "z_loss": 1e-4},
        {"label_smoothing": 0.1},
        {"scratch_bytes": 48 * MIB},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_a_real_shape_is_right_and_repeatable(setup, options):
    tensors = setup.inputs(1500, 768, 50257, bias=True)
    upstream = None if "reduction" in options else torch.tensor(1000.0)
    first = setup.check(tensors, upstream, **options)
    for _ in range(3):
        assert all(map(torch.equal, first, run(tensors, upstream, **options)))


@pytest.mark.parametrize("options", [{}, {"softcap": 30.0, "temperature": 0.7}], ids=["bare", "epilogue"])
def test_scores_at_a_real_shape(setup, options):
    tensors = setup.inputs(1500, 768, 50257, spread=6.0 if setup.dtype != torch.float16 else 2.0)
    ids = torch.randint(50257, (1500, 16), device=DEVICE)
    used = (*DIFFERENTIABLE, "score_log_probs")
    got = check_scores(setup, tensors, used, outputs=(*DIFFERENTIABLE, "log_sum_sq_probs"), score_ids=ids, **options)
    want = plain_scores(*map(reference.exact, tensors), **options)
    if setup.dtype != torch.float16:
        assert (got["log_probs"] - want["log_probs"]).abs().max() <= 1e-3


@pytest.mark.parametrize("setup", GENERAL, ids=str, indirect=True)
@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd"])
def test_a_divergence_at_a_real_shape(setup, kind):
    tensors, mask = divergence_inputs(setup, 1500, 50257, hidden_size=512)
    first = check_divergence(setup, tensors, torch.tensor(1000.0), kind=kind, mask=mask)
    assert all(map(torch.equal, first, check_divergence(setup, tensors, torch.tensor(1000.0), kind=kind, mask=mask)))


def test_a_block_in_the_gradients_own_memory(setup):
    with watched_plans() as ran:
        setup.check(setup.inputs(4096, 2048, 32768, ignored=0), torch.tensor(300.0), scratch_bytes=24 * MIB)
    assert setup.route != "hopper" or ran[0][1].borrow > 0


@pytest.mark.parametrize("chunks", [1, 8, 16, 256])
def test_rounding_does_not_build_up_over_chunks(setup, chunks, monkeypatch):
    monkeypatch.setattr("logitless.ops.head.plan._Planner.fits", lambda _, tiling: tiling.rows <= 4096 // chunks)
    with watched_plans() as ran:
        setup.check(setup.inputs(4096, 1024, 16384, ignored=0), torch.tensor(300.0))
    assert [4096 // tiling.rows for _, tiling in ran] == [chunks]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("limit", [32 * MIB, 200 * MIB])
def test_scratch_bytes_caps_the_memory(setup, reduction, limit):
    hidden, weight, target, _ = setup.inputs(4096, 1024, 32768)
    peak = peak_bytes(lambda: run([hidden, weight, target], reduction=reduction, scratch_bytes=limit))
    assert 0 < peak - hidden.nbytes - weight.nbytes <= limit


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_overflow_rescue(reduction):
    with HOPPER.active():
        hidden, weight, target, _ = HOPPER.inputs(3000, 256, 20000, ignored=0)
        hidden = HOPPER.leaf(hidden * torch.tensor([1, 1, 4, 8, 64], device=DEVICE).repeat(600)[:, None])
        assert HOPPER.check([hidden, weight, target], reduction=reduction)[0].max() > 100


def assert_last_rows_match(whole, part, dtype):
    rows = len(part[0])
    reference.assert_matches([whole[0][-rows:], whole[1][-rows:]], part, dtype)


@pytest.mark.parametrize("setup", [HOPPER, GENERAL[2]], ids=str, indirect=True)
@pytest.mark.parametrize("tokens, hidden_size, vocab", [(17000, 64, 131072), (270000, 8192, 64), (64, 8192, 270000)])
def test_offsets_past_2_to_the_31(setup, tokens, hidden_size, vocab):
    options = {"device": DEVICE, "dtype": setup.dtype}
    hidden = torch.randn(tokens, hidden_size, **options).requires_grad_()
    weight = torch.randn(vocab, hidden_size, **options).mul_(2 / hidden_size**0.5)
    target = vocab - 1 - torch.randint(64, (tokens,), device=DEVICE)
    with watched_plans() as ran:
        whole = run([hidden, weight, target], reduction="none", scratch_bytes=2**35)
    assert [tiling.rows for _, tiling in ran] == [tokens]
    last = [hidden[-64:].float(), weight.float(), target[-64:]]
    assert_last_rows_match(
        whole, reference.evaluate(reference.linear_cross_entropy, last, reduction="none"), setup.dtype
    )


def test_existing_logits_past_2_to_the_31():
    logits = torch.randn(17000, 131072, device=DEVICE, dtype=torch.bfloat16).requires_grad_()
    target = torch.randint(131072, (17000,), device=DEVICE).index_fill(0, torch.tensor(0, device=DEVICE), -100)
    whole = reference.evaluate(logitless.cross_entropy, [logits, target], reduction="none")
    part = reference.evaluate(reference.cross_entropy, [logits[-64:].double(), target[-64:]], reduction="none")
    assert_last_rows_match(whole, part, torch.bfloat16)


def test_a_gradient_past_2_to_the_31_is_rescaled():
    from logitless.kernels.head.rescale import rescale

    values = torch.ones(2**31 + 5000, device=DEVICE, dtype=torch.bfloat16)
    rescale(values, torch.tensor(3.0, device=DEVICE))
    assert [extreme.item() for extreme in values.aminmax()] == [3, 3]


def test_the_label_read_is_the_only_wait(setup):
    tensors = setup.inputs(300, 64, 1000)
    want = setup.check(tensors)
    torch.cuda.set_sync_debug_mode("error")  # it lets the wait for an event through
    try:
        got = run(tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, got, want))


def test_on_a_side_stream(setup):
    tensors = setup.inputs(300, 64, 1000)
    want = setup.check(tensors)
    with torch.cuda.stream(torch.cuda.Stream()):
        got = run(tensors)
    torch.cuda.synchronize()
    assert all(map(torch.equal, got, want))


def test_a_target_on_the_cpu_is_named(setup):
    hidden, weight, target, _ = setup.inputs()
    with pytest.raises(ValueError, match="target is on cpu"):
        logitless.linear_cross_entropy(hidden, weight, target.cpu())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_a_gpu_that_is_not_the_current_one(setup):
    setup.check([x.to("cuda:1") for x in setup.inputs(bias=True)])
