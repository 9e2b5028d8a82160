# A base model learns to call tools. examples/tools/run.py writes the chats first.
model: HuggingFaceTB/SmolLM2-135M
data: ../../out/tools/chats.jsonl
chat_template: template.jinja
repair_tokens: true  # The base model has ChatML's tokens, but was never trained on them.
eval_fraction: 0.05
max_length: 128
completions: 0
training:
  output_dir: ../../out/tools/model
  max_steps: 30
  per_device_train_batch_size: 3
  learning_rate: 1.5e-4
  warmup_steps: 3
  logging_steps: 5
  save_strategy: "no"
