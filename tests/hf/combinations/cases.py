"""Sets of features, among which every pair occurs, and the models and batches that each set needs."""

import peft
import pytest
import torch
import transformers

import logitless
from tests.hf import tiny
from tests.hf.backbone import batches  # noqa: F401  It skips the tests where nothing is unpadded.
from tests.hf.layers.experts_models import TARGETS
from tests.ops.setups import DEVICE

CHECKPOINTS = {"checkpoints", "reentrant"}
BUDGETS = {"recompute", "offload", "tiles"}
FEATURES = {"padded", "shared", "graphs", "lora", "nf4", "dropout", "fp8", "experts", "accumulate"}
FEATURES |= CHECKPOINTS | BUDGETS
CASES = [
    "padded shared graphs lora nf4 dropout fp8 experts accumulate checkpoints recompute offload tiles",
    "padded shared lora nf4 dropout fp8 experts accumulate checkpoints",
    "padded shared lora nf4 dropout fp8 experts accumulate reentrant",
    "padded graphs checkpoints",
    "shared graphs reentrant lora accumulate",
    "shared graphs recompute offload tiles reentrant",
    "offload tiles lora accumulate",
]
"""A budget takes the place of checkpointing, so each feature also meets checkpointing without one."""
MORE_CASES = [
    "padded shared graphs lora nf4 dropout fp8 experts accumulate checkpoints",
    "padded graphs reentrant lora nf4 dropout",
    "padded shared graphs lora nf4 dropout experts recompute offload tiles",
    "padded shared graphs checkpoints experts accumulate",
    "shared graphs lora dropout",
    "shared recompute lora nf4 experts",
    "offload tiles experts",
    "shared reentrant fp8 experts accumulate",
    "padded graphs recompute fp8",
    "padded offload tiles fp8",
    "offload tiles lora nf4 dropout fp8",
    "padded shared graphs lora nf4 dropout recompute offload tiles",
]
"""For a GPU, where kernels cost no time: the same without FP8's wide bound, and with the weights themselves trained.

Before 0.22, PEFT gives no LoRA to the dense MLP of a model with experts, so LoRA also meets tiles without them.
"""

SCALE = 8 if DEVICE.type == "cuda" else 1
"""Of lengths. A GPU has the real buckets, and the interpreter takes its time over every token."""
WIDTH = 128 if DEVICE.type == "cuda" else 32
LAYERS, EXPERTS, RATE = 2, 4, 0.25
LENGTHS = [(4, 3), (7, 6), (6, 8), (16, 12)]
"""Those of each batch's rows. The second and the third fall into one bucket, and the last into a larger one."""


def batch(features, index):
    lengths = torch.tensor(LENGTHS[index]) * SCALE - SCALE // 4
    width, generator = int(lengths.max()), torch.Generator().manual_seed(index)
    ids = torch.randint(3, tiny.VOCAB, (len(lengths), width), generator=generator)
    ids[:, 0] = torch.arange(len(lengths))
    if "shared" in features:  # Graphs share a prompt only if that saves a quarter of the tokens.
        prompt = int(lengths.min()) - SCALE
        ids[1:, :prompt] = ids[0, :prompt]
        ids[:, prompt] = torch.arange(len(lengths))
    real = torch.arange(width) < (lengths[:, None] if "padded" in features else torch.full((len(lengths), 1), width))
    labels = ids.where(real & (torch.arange(width) > 0), -100)
    inputs = {"input_ids": ids, "attention_mask": real.long(), "labels": labels}
    return {name: each.to(DEVICE) for name, each in inputs.items()}


def save_base(folder, has_experts):
    """Save a bf16 model. With experts its first layer is still dense, so that there is an MLP to tile."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "head_dim": WIDTH // 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": LAYERS}
    mixture = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": WIDTH, "mlp_only_layers": [0]}
    model = tiny.model("qwen3_moe", **sizes, **mixture) if has_experts else tiny.model("qwen3", **sizes)
    with torch.no_grad():
        for name, each in model.named_parameters():
            each *= 5 if "embed" in name else 3 / WIDTH**0.5 if each.dim() > 1 else 1
        if has_experts:
            _route_by_token(model)
    model.bfloat16().save_pretrained(folder)


def _route_by_token(model):
    """Give each id its two experts by a wide margin. A choice that rounding tips would drown every other error."""
    orders = torch.rand(tiny.VOCAB, EXPERTS, generator=torch.Generator().manual_seed(0)).argsort()
    model.model.embed_tokens.weight[:, :EXPERTS] = torch.tensor([4.0, 3, -3, -4])[orders]
    model.model.layers[1].mlp.gate.weight.copy_(torch.eye(EXPERTS, WIDTH) / 4)


def load(folder, features, decoded=(), dtype=torch.bfloat16):
    """Load the base as users do. `decoded` may name "experts" or "all", whose 4-bit weights then become plain ones."""
    options = {"dtype": torch.bfloat16, "device_map": {"": DEVICE}}
    if "nf4" in features:
        pytest.importorskip("bitsandbytes")
        options["quantization_config"] = logitless.nf4_config()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    if "nf4" in features and decoded:
        model.dequantize() if decoded == "all" else logitless.dequantize_experts(model)
    model = model if dtype is torch.bfloat16 else torch.nn.Module.float(model)
    if features & CHECKPOINTS:
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in features})
    return (_with_lora(model, features) if "lora" in features else model).train()


def _with_lora(model, features):
    stacks = TARGETS if "experts" in features else None
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*\.\w+_proj", target_parameters=stacks)
    model, generator = peft.get_peft_model(model, config), torch.Generator().manual_seed(0)
    for name, each in model.named_parameters():
        if "lora_" in name:  # PEFT may hold some factors in bf16, and the reference must have the same values.
            each.data.copy_(torch.randn(each.shape, generator=generator).mul(0.5 / WIDTH**0.5).bfloat16())
    for layer in lora_layers(model) if "dropout" in features else ():
        layer.lora_dropout["default"] = torch.nn.Dropout(RATE)  # PEFT's own option refuses a model with experts.
    return model


def lora_layers(model):
    return [each for name, each in model.named_modules() if name.endswith("_proj") and hasattr(each, "lora_A")]
