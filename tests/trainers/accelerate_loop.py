"""A user's own loop, which names the family before the model exists. Usage: `accelerate_loop.py patched|stock`."""

import json
import sys

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from transformers import AutoModelForCausalLM, AutoTokenizer

if sys.argv[1] == "patched":
    from logitless.liger import apply_liger_kernel_to_qwen2

    apply_liger_kernel_to_qwen2()

settings = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_allow_untested_optimizer": True,
    # By default weights this small stay gathered, and a read from outside the head would go unpunished.
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 20_000},
}
accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=settings, zero3_init_flag=True))
model = AutoModelForCausalLM.from_pretrained("model").train()
assert model.lm_head.weight is not model.model.embed_tokens.weight and model.lm_head.weight.numel() == 0
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
assert model.module.lm_head.weight.ds_tensor.numel() * 2 == model.module.lm_head.weight.ds_numel

tokenizer = AutoTokenizer.from_pretrained("model")
with open("chat.jsonl") as file:
    texts = [json.loads(line)["messages"][1]["content"] for line in file][torch.distributed.get_rank() :: 2]
for step in range(3):
    batch = tokenizer(texts[2 * step : 2 * step + 2], padding=True, return_tensors="pt", return_token_type_ids=False)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    model.eval()
    with torch.no_grad():
        assert model(**batch).logits.shape[-1] >= len(tokenizer)
    model.train()
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
accelerator.end_training()
