"""Plain scripts under ZeRO-3, which name a family before they make the model."""

from tests.trainers import runs


def test_a_family_named_before_an_untied_model_is_loaded_under_zero3(tmp_path):
    runs.print_versions("accelerate", "deepspeed")
    runs.prepare(tmp_path, "qwen2")
    patched, stock = (
        runs.run(tmp_path, name, [*runs.two_ranks(), str(runs.HERE / "accelerate_loop.py"), name], LOCAL_SIZE="2")
        for name in ("patched", "stock")
    )
    runs.assert_same_training(patched, stock, ranks=2, engines=["ZeRO-3 sequence_parallel=1"])
    assert patched.ranks[0]["losses"] != patched.ranks[1]["losses"]


def test_a_model_constructed_inside_zero_init(tmp_path):
    program = """
import deepspeed, torch, transformers
from logitless.liger import apply_liger_kernel_to_gemma2
apply_liger_kernel_to_gemma2()
sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=1, final_logit_softcapping=2.7)
with deepspeed.zero.Init(dtype=torch.bfloat16):
    model = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes, pad_token_id=None))
    later = torch.nn.Linear(4, 4)
assert model.lm_head.weight.numel() == later.weight.numel() == 0
"""
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_SIZE": "1"}
    output = runs.run(tmp_path, "patched", ["python", "-c", program], **alone).output
    assert "fused: linear 32 x 64, soft-cap 2.7\n" in output, output
