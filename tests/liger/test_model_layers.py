"""The layers for particular models take those models' weights, and compute what transformers' own classes do."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from logitless import liger

SIZES = {"hidden_size": 16, "intermediate_size": 24, "hidden_act": "silu"}
WIDE = {
    "use_double_wide_mlp": True,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["full_attention"] * 4,
}
GEMMA = getattr(transformers, "Gemma4TextConfig", SimpleNamespace)(**SIZES, **WIDE)
LAYERS = [
    ("LigerRMSNormForGemma2", "gemma2.Gemma2RMSNorm", (16, 0.1), {}),
    ("LigerRMSNormForGemma3", "gemma3.Gemma3RMSNorm", (16,), {}),
    ("LigerRMSNormForGemma4", "gemma4.Gemma4RMSNorm", (16,), {}),
    ("LigerRMSNormForGemma4", "gemma4.Gemma4RMSNorm", (16,), {"with_scale": False}),
    ("LigerRMSNormForOlmo2", "olmo2.Olmo2RMSNorm", (16,), {}),
    ("LigerRMSNormForQwen3Next", "qwen3_next.Qwen3NextRMSNorm", (16,), {}),
    ("LigerQwen3MoeSwiGLUMLP", "qwen3_moe.Qwen3MoeMLP", (SimpleNamespace(**SIZES), 8), {}),
    ("LigerHunyuanV1SwiGLUMLP", "hunyuan_v1_moe.HunYuanMoEV1MLP", (SimpleNamespace(**SIZES),), {}),
    ("LigerPhi3SwiGLUMLP", "phi3.Phi3MLP", (SimpleNamespace(**SIZES),), {}),
    ("LigerGEGLUMLPForGemma4", "gemma4.Gemma4TextMLP", (GEMMA, 1), {}),
    ("LigerGEGLUMLPForGemma4", "gemma4.Gemma4TextMLP", (GEMMA, 2), {}),
    (
        "LigerFalconH1SwiGLUMLP",
        "falcon_h1.FalconH1MLP",
        (SimpleNamespace(**SIZES, mlp_bias=True, mlp_multipliers=(0.7, 1.6)),),
        {},
    ),
]


def stock_class(path):
    family, name = path.split(".")
    return getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), name)


def assert_same_layer(ours, stock, *more):
    torch.manual_seed(0)
    for each in stock.parameters():
        torch.nn.init.normal_(each, std=0.3)
    ours.load_state_dict(stock.state_dict())
    x, upstream, found = torch.randn(5, 16, requires_grad=True), torch.randn(5, 16), []
    for layer in (ours, stock):
        output, leaves = layer(x, *more), [each for _, each in sorted(layer.named_parameters())]
        found.append([output, *torch.autograd.grad(output, [x, *leaves], upstream)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(("name", "path", "arguments", "options"), LAYERS, ids=[each[0] for each in LAYERS])
def test_it_is_the_models_layer(name, path, arguments, options):
    ours, stock = getattr(liger, name)(*arguments, **options), stock_class(path)(*arguments, **options)
    if "Norm" in name:
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert_same_layer(ours, stock)


def test_mixtrals_expert_has_its_own_names():
    config, x = SimpleNamespace(**SIZES), torch.randn(5, 16)
    layer = liger.LigerBlockSparseTop2MLP(config)
    want = layer.w2(torch.nn.functional.silu(layer.w1(x)) * layer.w3(x))
    torch.testing.assert_close(layer(x), want)
    torch.testing.assert_close(liger.LigerMLPFunction.apply(x, layer.w1.weight, layer.w3.weight, layer.w2.weight), want)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float32])
@pytest.mark.filterwarnings("ignore:Casting complex values")
def test_llama4s_vision_rope(dtype):
    q, k = torch.randn(2, 3, 5, 4, 8)
    turns = torch.polar(torch.ones(5, 1, 4), torch.randn(5, 1, 4)).to(dtype)
    want = stock_class("llama4.vision_apply_rotary_emb")(q, k, turns)
    torch.testing.assert_close(liger.liger_llama4_vision_rotary_pos_emb(q, k, turns), want)


def test_the_embedding_gives_zero_for_padding():
    layer = liger.LigerEmbedding(5, 4, padding_idx=2)
    torch.nn.init.ones_(layer.weight)
    output = layer(torch.tensor([1, 2, 1]))
    output.sum().backward()
    assert output.sum(1).tolist() == [4, 0, 4] and layer.weight.grad[:, 0].tolist() == [0, 2, 0, 0, 0]


def test_the_experts():
    config = transformers.Qwen3MoeConfig(
        **SIZES, moe_intermediate_size=8, num_experts=4, experts_implementation="eager"
    )
    stock = getattr(transformers.models.qwen3_moe.modeling_qwen3_moe, "Qwen3MoeExperts", None)
    if stock is None:
        pytest.skip("this transformers does not stack experts")
    weights, chosen = torch.rand(5, 4).topk(2)
    assert_same_layer(liger.LigerExperts(config), stock(config), chosen, weights)
