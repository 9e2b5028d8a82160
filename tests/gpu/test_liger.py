"""Every adapter against Liger itself, on the same inputs. It needs `liger-kernel`, from the `peers` extra.

Without a GPU Liger's kernels run under Triton's interpreter, which is enough for fp32.
"""

import importlib
import inspect
import pkgutil
import re
from types import SimpleNamespace

import pytest
import torch

from logitless import liger as ours
from logitless.liger import chunked_loss
from logitless.liger.absent import reason_for
from tests.hf import tiny
from tests.liger import cases

liger_kernel = pytest.importorskip("liger_kernel")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
# Each of several steps rounds by up to 2**-9.
BF16 = 2e-2
PUBLIC = r"Liger\w+(?<!Base)|liger_\w+|[a-z]\w+_(for|back)ward|\w+EntropyOutput|apply_tiled_mlp|is_transformers_\w+"


class Scalar(float):
    def to(self, dtype):
        return float(self)


def fit_to_interpreter():
    """It has no libdevice, and leaves a kernel's float arguments as Python's."""
    ops = {
        name: importlib.import_module(f"liger_kernel.ops.{name}")
        for name in ("cross_entropy", "geglu", "rms_norm", "swiglu", "layer_norm", "group_norm", "fused_add_rms_norm")
    }
    ops["cross_entropy"].tanh = ops["geglu"].tanh = lambda x: 2 * (2 * x).sigmoid() - 1
    for name in ("rms_norm", "layer_norm", "group_norm", "fused_add_rms_norm"):
        ops[name].rsqrt = lambda x: x.rsqrt()
    ops["swiglu"].float = Scalar


def public_names():
    """Map each of Liger's public names to its value. Of two with one name, the chunked loss's gives way."""
    found = {}
    for package in ("chunked_loss", "ops", "transformers.experimental", "transformers"):
        root = importlib.import_module(f"liger_kernel.{package}")
        inside = [f"{root.__name__}.{each.name}" for each in pkgutil.iter_modules(root.__path__) if not each.ispkg]
        # Its ops' modules hold kernels, and its monkey patch is compared below. The last needs another package.
        inside = [] if package == "ops" else [name for name in inside if not name.endswith((".monkey_patch", ".moe"))]
        for module in (*map(importlib.import_module, inside), root):
            found |= {name: each for name, each in vars(module).items() if re.fullmatch(PUBLIC, name)}
    found |= {name: each for name, each in vars(liger_kernel.ops).items() if re.fullmatch(PUBLIC, name)}
    return found


@pytest.fixture(scope="module")
def theirs():
    names = public_names()
    liger_kernel.set_impl("nvidia-triton")  # Otherwise its choice depends on what else is installed.
    if DEVICE == "cpu":
        fit_to_interpreter()
    return SimpleNamespace(**names)


def test_each_name_is_there_or_says_why_not(theirs):
    missing = {name for name in vars(theirs) if name not in ours.__all__}
    assert len(vars(theirs)) > 150 and {name for name in missing if reason_for(name) is None} == set()
    assert set(ours.__all__) <= vars(theirs).keys()


def skip_if_liger_cannot(case):
    if DEVICE == "cpu" and cases.CASES[case][0] in (cases.linear_jsd, cases.linear_kl):
        pytest.skip("Liger's kernel does not run under the interpreter")
    if DEVICE == "cuda" and case == "scaled_ce":
        pytest.importorskip("cutlass")


def errors(got, want):
    assert got.keys() == want.keys()
    return {name: cases.error(name, got[name], want[name]) for name in want}


@pytest.mark.parametrize("case", cases.CASES)
def test_fp32(theirs, case):
    skip_if_liger_cannot(case)
    found = errors(*(cases.results(case, library, torch.float32, DEVICE) for library in (ours, theirs)))
    assert max(found.values()) < 1e-4, found


@pytest.mark.gpu
@pytest.mark.parametrize("case", cases.CASES)
def test_bf16(theirs, case):
    """Against Liger's fp32 result too, which shows whose rounding a difference is."""
    skip_if_liger_cannot(case)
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


def assert_takes_the_same_calls(own, other, name):
    """Ours may have more parameters, and more defaults. Whether Liger may overwrite a tensor makes no difference."""
    assert len(own) >= len(other), name
    for (label, default), (their_label, their_default) in zip(own, other, strict=False):
        assert label == their_label or name.endswith("Function"), name  # A Function's are positional.
        assert default == their_default or their_default is inspect.Parameter.empty or label == "in_place", (
            name,
            label,
        )


def test_the_signatures_are_ligers(theirs):
    chunked = importlib.import_module("liger_kernel.chunked_loss.functional")
    pairs = [(name, getattr(ours, name), getattr(theirs, name)) for name in ours.__all__]
    pairs += [(name, getattr(chunked_loss, name), each) for name, each in vars(chunked).items() if "iger" in name]
    for name, own, other in pairs:
        function = getattr(other, "__self__", other)
        if isinstance(function, type) and issubclass(function, torch.autograd.Function):
            assert_takes_the_same_calls(parameters(getattr(own, "apply", own)), parameters(function.forward)[1:], name)
        elif name.endswith("Function"):
            assert_takes_the_same_calls(parameters(own.apply), parameters(other.apply), name)
        else:
            assert_takes_the_same_calls(parameters(own), parameters(other), name)
            if hasattr(other, "forward"):
                assert_takes_the_same_calls(parameters(own.forward), parameters(other.forward), name)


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
