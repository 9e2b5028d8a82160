# QLoRA on two sources, one of them with tool calls. dpo.yaml goes on from its adapter: see docs/dpo.md.
model: HuggingFaceTB/SmolLM2-135M
data: [calls.jsonl, {path: ../chat.jsonl, weight: 0.5}]
chat_template: template.jinja
repair_tokens: true  # The base model has ChatML's tokens, but was never trained on them.
max_length: 128
quantize: nf4
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
completions: 1
training:
  output_dir: ../../out/tools/qlora
  max_steps: 24
  per_device_train_batch_size: 3
  learning_rate: 1e-3
  logging_steps: 4
