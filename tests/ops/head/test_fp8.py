"""The backward matmuls in FP8: the exact route's loss, gradients within 6e-3, and a reason wherever it steps aside."""

from dataclasses import replace

import pytest
import torch

import logitless
from logitless.ops.head import passes, plan, routes
from logitless.ops.head.labels import Targets
from logitless.ops.head.types import Head
from tests.ops import reference
from tests.ops.head.fp8_calls import GRADIENT_ERROR, ask, check, in_fp8
from tests.ops.memory import MIB
from tests.ops.setups import DEVICE, GENERAL, HOPPER, watched_plans

fp8 = pytest.importorskip("logitless.ops.head.fp8")

LEAST = routes.FP8_LEAST


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(routes, "FP8_LEAST", (0, 0, 0))
    with HOPPER.active():
        yield


OPTIONS = {
    "plain": {},
    "sum": {"reduction": "sum"},
    "epilogue": {"logit_scale": 1.7, "softcap": 12.0},
    "z_loss": {"z_loss": 1e-2},
    "class_weight": {"class_weight": torch.linspace(0, 2, 700, device=DEVICE)},
    "token_weight": {"token_weight": torch.linspace(-1, 3, 40, device=DEVICE)},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(options, matmuls):
    check(HOPPER.inputs(40, 48, 700), torch.tensor(0.3), **options)
    assert matmuls == [(700, 32, 48), (30, 704, 48)]


@pytest.mark.parametrize("shape", [(1, 16, 2), (17, 16, 4099), (9, 1040, 33), (130, 16, 33)], ids=str)
def test_ragged_shapes(shape):
    check(HOPPER.inputs(*shape, ignored=0))


@pytest.mark.parametrize("spread", [0.01, 1.0, 6.0, 60.0])
def test_flat_and_peaked_rows(spread):
    check(HOPPER.inputs(24, 32, 500, spread=spread))


def test_the_dense_part_counts(monkeypatch):
    monkeypatch.setattr(fp8, "_fp8_matmul", lambda out, *_: out.zero_())
    with pytest.raises(AssertionError):
        check(HOPPER.inputs(24, 32, 500))


@pytest.mark.parametrize("likely", [30, 31, 32, 33])
def test_as_many_outliers_as_a_row_can_have(likely):
    """The bias makes that many entries equally likely, and the target is the last column."""
    hidden, weight, target, _ = HOPPER.inputs(8, 32, 200, spread=1e-3, ignored=0)
    bias = torch.where(torch.arange(200, device=DEVICE) < likely, 30.0, 0.0).bfloat16()
    got = reference.evaluate(in_fp8, [hidden, weight, target.fill_(199), bias])
    want = reference.evaluate(reference.linear_cross_entropy, [*map(reference.exact, (hidden, weight, target, bias))])
    assert reference.error(got[2][199], want[2][199]) <= GRADIENT_ERROR
    # Entries under 1/31 of the row are rounded to 4 bits, and here all the same way.
    assert reference.error(got[2][:likely], want[2][:likely]) <= (GRADIENT_ERROR if likely == 30 else 2**-4)


@pytest.mark.parametrize("lead", [10.0, 20.0, 200.0])
def test_sure_tokens_keep_their_small_gradients(lead):
    hidden, weight, target, _ = HOPPER.inputs(24, 32, 500, ignored=0)
    bias = (torch.arange(500, device=DEVICE) == 7).bfloat16() * (lead + 10)
    tensors = [hidden, weight, target.fill_(7), bias]
    if lead < 100:
        check(tensors)
    else:
        assert not any(each.any() for each in reference.evaluate(in_fp8, tensors))


def test_a_frozen_head_and_frozen_inputs(matmuls):
    hidden, weight, target, _ = HOPPER.inputs(20, 32, 300, ignored=0)
    check([hidden, weight.detach(), target])
    check([hidden.detach(), weight, target])
    assert matmuls == [(20, 304, 32), (300, 32, 32)]


@pytest.mark.parametrize("chunks", [2, 8, 16])
def test_chunks_parts_and_slabs(chunks, matmuls, monkeypatch):
    monkeypatch.setattr(plan, "SPLIT_K_ENTRIES", 0)
    monkeypatch.setattr(plan._Planner, "fits", lambda self, tiling: tiling.rows <= 32 // chunks)
    monkeypatch.setattr(fp8, "_part_rows", lambda rows, columns: -(-rows // 2))
    monkeypatch.setattr(fp8, "SLAB_ROWS", 128)
    with watched_plans() as ran:
        check(HOPPER.inputs(32, 32, 200, ignored=0))
    assert ran[0][1].fp32 == (chunks > 8) and len(matmuls) == 3 * chunks


@pytest.mark.parametrize("ignored", [0, 0.5])
def test_speculating_that_no_token_is_ignored(ignored, monkeypatch):
    monkeypatch.setattr(Targets, "is_under_way", lambda self: True)
    check(HOPPER.inputs(ignored=ignored))


def test_it_repeats_to_the_bit():
    tensors = HOPPER.inputs(40, 32, 50)
    assert all(map(torch.equal, check(tensors), reference.evaluate(in_fp8, tensors)))


@pytest.mark.parametrize("spoiled", [0, 1])
def test_a_nan_reaches_both_gradients(spoiled):
    tensors = HOPPER.inputs(ignored=0)
    tensors[spoiled].data[3, 5] = torch.nan
    assert all(each.isnan().any() for each in reference.evaluate(in_fp8, tensors))


def test_no_target_and_no_gradient_need_no_matmuls(matmuls):
    hidden, weight, target, _ = HOPPER.inputs()
    assert not any(each.any() for each in reference.evaluate(in_fp8, [hidden, weight, torch.full_like(target, -100)]))
    with torch.no_grad():
        assert in_fp8(hidden, weight, target) == logitless.linear_cross_entropy(hidden, weight, target)
    assert not matmuls


def test_a_second_backward_pass_is_exact(matmuls):
    hidden, weight, target, _ = HOPPER.inputs()
    loss = in_fp8(hidden, weight, target)
    loss.backward(retain_graph=True)
    again = torch.autograd.grad(loss, (hidden, weight))
    reference.assert_matches([loss, *again], HOPPER.check([hidden, weight, target]), torch.bfloat16)
    assert len(matmuls) == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(matmuls, dynamic):
    tensors = HOPPER.inputs()
    torch.compiler.reset()
    compiled = torch.compile(ask, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert all(map(torch.equal, reference.evaluate(compiled, tensors), check(tensors)))
    assert len(matmuls) == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reduction": "none"}, "reduction='none'"),
        ({"label_smoothing": 0.1}, "label_smoothing=0.1"),
        ({"bias": torch.zeros(150, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)}, "bias is trained"),
        ({"scratch_bytes": 64 * MIB}, "scratch_bytes"),
        ({"precision": "bf16"}, "got 'bf16'"),
        ({"precision": True}, "got True"),
    ],
)
def test_an_option_that_it_cannot_take_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        logitless.linear_cross_entropy(*HOPPER.inputs()[:3], **{"precision": "fp8", **options})


UNSUPPORTED = {"multiple of 16": (HOPPER, 24), "the route is general": (GENERAL[1], 32), "too small": (HOPPER, 32)}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("words", UNSUPPORTED)
def test_where_it_cannot_run_or_gain_it_is_exact_and_says_why(words, compiled, matmuls, monkeypatch):
    monkeypatch.setattr(routes, "FP8_LEAST", LEAST)
    setup, hidden_size = UNSUPPORTED[words]
    tensors = setup.inputs(hidden_size=hidden_size)
    torch.compiler.reset()
    function = torch.compile(ask, fullgraph=True, backend="aot_eager") if compiled else ask
    with setup.active(), pytest.warns(UserWarning, match=words):
        assert all(map(torch.equal, reference.evaluate(function, tensors), setup.check(tensors)))
    assert not matmuls


def test_fp16_operands_under_autocast_are_exact(matmuls):
    hidden, weight, target, _ = GENERAL[2].inputs()
    with torch.autocast(DEVICE.type, torch.bfloat16), pytest.warns(UserWarning, match="float16"):
        assert ask(hidden, weight, target) == logitless.linear_cross_entropy(hidden, weight, target)
    assert not matmuls


@pytest.mark.parametrize(
    ("tokens", "hidden_size", "vocab", "gains"),
    [
        (16384, 4096, 128256, True),
        (8192, 2304, 256000, True),
        (8192, 8192, 128256, True),
        (8192, 8192, 256000, False),
        (8192, 16384, 65536, False),
        (16384, 896, 151936, True),
        (65536, 576, 49152, False),
        (512, 4096, 256000, False),
        (4096, 2048, 32000, False),
    ],
)
def test_which_real_heads_get_it(tokens, hidden_size, vocab, gains, monkeypatch):
    monkeypatch.setattr(routes, "FP8_LEAST", LEAST)
    head = Head(*(torch.empty(rows, hidden_size, dtype=torch.bfloat16, device="meta") for rows in (tokens, vocab)))
    assert routes.choose_fp8(routes.Choice("hopper", ""), head, None).fp8 == gains


@pytest.mark.parametrize(
    ("tokens", "hidden_size", "vocab", "chunks"),
    [(16384, 4096, 128256, 2), (8192, 3584, 152064, 1), (8192, 2304, 256000, 2)],
)
def test_real_heads_take_few_chunks(tokens, hidden_size, vocab, chunks):
    size = plan.Size(
        tokens, vocab, hidden_size, 2, 0, hidden_size, hidden_size, 2 * hidden_size, False, 1, True, block_item=1
    )
    budget = plan.Budget(passes.FP8_SCRATCH, strict=False)
    (tiling,) = plan.plan(size, fp8.Fp8Route(hidden_size, True), budget, inputs=True, weights=True)
    assert tokens == chunks * tiling.rows and not tiling.fp32


@pytest.mark.parametrize(("hidden_size", "vocab"), [(8192, 2**17), (8192, 32000), (4096, 2**18), (896, 2**20)])
@pytest.mark.parametrize("tokens", [8192, 2**20])
def test_the_largest_heads_that_get_it_fit_the_scratch(tokens, hidden_size, vocab):
    size = plan.Size(
        tokens, vocab, hidden_size, 2, 4, hidden_size, hidden_size, 2 * hidden_size, False, 3, True, block_item=1
    )
    (tiling,) = plan.plan(
        size, fp8.Fp8Route(hidden_size, True), plan.Budget(passes.FP8_SCRATCH, False), inputs=True, weights=True
    )
    assert tiling.columns == vocab and tiling.rows >= 896
    lean = plan.Budget(hidden_size * vocab + passes.FP8_LEAN_CHUNK, False)
    (tiling,) = plan.plan(
        replace(size, tokens=8192), fp8.Fp8Route(hidden_size, False), lean, inputs=True, weights=False
    )
    assert tiling.columns == vocab and tiling.rows >= 384
