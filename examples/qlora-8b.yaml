# QLoRA on an 8B model, for a card of 24 GB. Point `data` at your own chats.
# logitless check examples/qlora-8b.yaml --card 24GB
# logitless train examples/qlora-8b.yaml
model: Qwen/Qwen3-8B
data: chat.jsonl
max_length: 4096
quantize: nf4
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
training:
  output_dir: ../out/qlora-8b
  num_train_epochs: 2
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 4
  learning_rate: 2e-4
  lr_scheduler_type: cosine
  save_steps: 200
  save_total_limit: 2
