# LoRA on conversations, with the loss on the assistant's turns: logitless train examples/chat-lora.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: chat.jsonl
eval_fraction: 0.25
max_length: 512
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
training:
  output_dir: ../out/chat-lora
  num_train_epochs: 3
  per_device_train_batch_size: 2
  learning_rate: 5e-4
  logging_steps: 3
