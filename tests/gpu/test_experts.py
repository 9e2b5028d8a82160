"""The experts where only a GPU can show it: real sizes, 64-bit offsets, graphs and runs of training."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import logitless
from logitless.hf.layers.experts.loading import quantize_experts
from tests.gpu.curves import curve
from tests.hf import tiny
from tests.hf.layers import experts_models as models
from tests.ops.layers.cases import check, run
from tests.ops.layers.experts_cases import GPT_OSS, SWIGLU, experts_case
from tests.ops.setups import Setup

pytestmark = [pytest.mark.gpu, models.needs_stacked_experts]

BF16 = Setup("general", torch.bfloat16)
# Each has the model's widths, and fewer experts so that fp64 fits beside other tests.
SHAPES = {
    "qwen3": (SWIGLU, {"sizes": (1500, 2048, 768, 24, 8)}),
    "qwen3 with lora": (SWIGLU, {"sizes": (1500, 2048, 768, 24, 8), "ranks": (16, 16)}),
    "gpt-oss": (GPT_OSS._replace(limit=7.0), {"sizes": (700, 2880, 2880, 6, 4), "bias": True, "transposed": True}),
}


@pytest.mark.parametrize("name", SHAPES)
def test_real_widths_are_accurate_repeatable_and_read_nothing_from_the_device(name):
    ours, eager, tensors = experts_case(BF16, SHAPES[name][0], **SHAPES[name][1])
    check(BF16, ours, eager, *tensors)
    want = run(ours, tensors, torch.bfloat16)
    torch.full((2**28,), torch.nan, device="cuda")  # The allocator hands this out again.
    assert all(map(torch.equal, run(ours, tensors, torch.bfloat16), want))
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours(*tensors).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_offsets_past_32_bits():
    tokens = 2**31 // (8 * 2048) + 64
    chosen = (torch.arange(tokens, device="cuda")[:, None] + torch.arange(8, device="cuda")) % 24
    whole, _, (x, weights, *rest) = experts_case(BF16, sizes=(tokens, 2048, 64, 24, 8), chosen=chosen)
    last = experts_case(BF16, sizes=(64, 2048, 64, 24, 8), chosen=chosen[-64:])[0]

    def ends(y):
        return [each[-64:] for each in (y, *torch.autograd.grad(y, [x, weights], y.detach()))]

    assert all(map(torch.equal, ends(whole(x, weights, *rest)), ends(last(x[-64:], weights[-64:], *rest))))


def sized(family):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 32}
    torch.manual_seed(0)
    options = {**models.FAMILIES[family], **sizes, "num_hidden_layers": 2, "num_experts_per_tok": 2}
    options.pop("layer_types", None)
    return AutoModelForCausalLM.from_config(tiny.config(family, **options)).cuda().train()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_200_bf16_steps_on_real_text_track_the_stock_curve(family):
    report = logitless.patch(patched := sized(family))
    want, got = curve(sized(family)), curve(patched)
    assert (report.layer_calls["experts"], report.layer_route, report.layer_fallbacks) == (400, "triton", {})
    assert want[-1] < 0.7 * want[0]
    print(f"{family}: from {want[0]:.3f} to {want[-1]:.3f}, apart by at most {(got / want - 1).abs().max():.1e}")
    torch.testing.assert_close(got, want, rtol=1e-2, atol=0)


@pytest.mark.parametrize("four_bits", [False, True])
def test_graphs_replay_lora_on_experts_as_the_routing_changes(four_bits):
    def train(**options):
        (base := sized("qwen3_moe").bfloat16()).gradient_checkpointing_enable({"use_reentrant": False})
        model = models.with_lora(base)
        if four_bits:
            pytest.importorskip("bitsandbytes")
            quantize_experts(model)
        report = logitless.patch(model, **options)
        return curve(model, 20), report

    (want, _), (got, report) = train(), train(graphs=True)
    assert report.replayed_calls == 19 and report.joined_calls["experts"] and not report.layer_fallbacks, report
    torch.testing.assert_close(got, want, rtol=2e-3, atol=0)
