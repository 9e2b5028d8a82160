"""Every adapter against Liger itself, on the same inputs. It needs `liger-kernel`, from the `peers` extra.

Without a GPU Liger's kernels run under Triton's interpreter, which is enough for fp32.
"""

import importlib
import inspect
from types import SimpleNamespace

import pytest
import torch

from logitless import liger as ours
from tests.hf import tiny
from tests.liger import cases

liger_kernel = pytest.importorskip("liger_kernel")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
# Each of several steps rounds by up to 2**-9.
BF16 = 2e-2


class Scalar(float):
    def to(self, dtype):
        return float(self)


def fit_to_interpreter():
    """It has no libdevice, and leaves a kernel's float arguments as Python's."""
    ops = {
        name: importlib.import_module(f"liger_kernel.ops.{name}")
        for name in ("cross_entropy", "geglu", "rms_norm", "swiglu")
    }
    ops["cross_entropy"].tanh = ops["geglu"].tanh = lambda x: 2 * (2 * x).sigmoid() - 1
    ops["rms_norm"].rsqrt = lambda x: x.rsqrt()
    ops["swiglu"].float = Scalar


@pytest.fixture(scope="module")
def theirs():
    # In this order, since `ops` and `chunked_loss` have different Functions of one name.
    modules = [importlib.import_module(f"liger_kernel.{name}") for name in ("transformers", "chunked_loss", "ops")]
    liger_kernel.set_impl("nvidia-triton")  # Otherwise its choice depends on what else is installed.
    if DEVICE == "cpu":
        fit_to_interpreter()
    names = [name for name in ours.__all__ if name != "CrossEntropyOutput"]
    return SimpleNamespace(**{name: next(getattr(m, name) for m in modules if hasattr(m, name)) for name in names})


def errors(got, want):
    assert got.keys() == want.keys()
    return {name: cases.error(name, got[name], want[name]) for name in want}


@pytest.mark.parametrize("case", cases.CASES)
def test_fp32(theirs, case):
    found = errors(*(cases.results(case, library, torch.float32, DEVICE) for library in (ours, theirs)))
    assert max(found.values()) < 1e-4, found


@pytest.mark.gpu
@pytest.mark.parametrize("case", cases.CASES)
def test_bf16(theirs, case):
    """Against Liger's fp32 result too, which shows whose rounding a difference is."""
    exact = cases.results(case, theirs, torch.float32, DEVICE)
    got, want = (cases.results(case, library, torch.bfloat16, DEVICE) for library in (ours, theirs))
    own, apart, ligers = errors(got, exact), errors(got, want), errors(want, exact)
    print(f"{case}: from Liger's fp32, ours {max(own.values()):.1e} and its bf16 {max(ligers.values()):.1e}")
    assert max(own.values()) < BF16, (own, ligers)
    assert max(apart.values()) < BF16, (apart, ligers)
    assert got["output 0"].dtype == want["output 0"].dtype


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.default) for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]


def test_the_signatures_are_ligers(theirs):
    for name, other in vars(theirs).items():
        own = getattr(ours, name)
        if name.endswith("Function"):
            assert parameters(own.apply) == parameters(other.forward)[1:]
            continue
        assert parameters(own) == parameters(other), name
        if isinstance(own, type):
            assert parameters(own.forward) == parameters(other.forward), name


def test_each_family_has_ligers_switches():
    patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    signature = importlib.import_module("logitless.liger.signatures").signature
    assert len(patches.MODEL_TYPE_TO_APPLY_LIGER_FN) > 40
    for model_type, other in patches.MODEL_TYPE_TO_APPLY_LIGER_FN.items():
        own = signature(model_type).parameters.values()
        assert [(each.name, each.default) for each in own if each.kind != each.KEYWORD_ONLY] == parameters(other)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_patched_model(scaled):
    apply = importlib.import_module("liger_kernel.transformers.monkey_patch").apply_liger_kernel_to_llama
    own, other = (tiny.model().to(DEVICE) for _ in range(2))
    report = ours.apply_liger_kernel_to_llama(model=own)
    # Liger's layer switches would change every other Llama in this process.
    apply(model=other, rope=False, rms_norm=False, swiglu=False)
    keywords = {"return_token_accuracy": True, "return_predicted_tokens": True, "use_token_scaling": scaled}
    (got, got_gradients), (want, want_gradients) = (
        tiny.step(model, tiny.batch(device=DEVICE) | keywords) for model in (own, other)
    )
    assert report.fused_calls == 1 and want.logits is None
    for name in ("loss", "token_accuracy", "predicted_tokens"):
        torch.testing.assert_close(got[name], want[name], rtol=1e-4, atol=0)
    assert tiny.largest_error(got_gradients, want_gradients)[0] < 1e-4
