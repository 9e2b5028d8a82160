# QLoRA on a mixture of experts, with adapters on attention and on every expert. The router stays frozen.
# logitless check examples/moe.yaml --card 48GB
# logitless train examples/moe.yaml
model: Qwen/Qwen3-30B-A3B
data: chat.jsonl
max_length: 4096
quantize: nf4
lora:
  r: 8
  lora_alpha: 16
  target_modules: [q_proj, k_proj, v_proj, o_proj]
  target_parameters: [experts.gate_up_proj, experts.down_proj]  # All of a layer's experts are in two tensors.
training:
  output_dir: ../out/moe
  num_train_epochs: 2
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 4
  learning_rate: 1e-4
  lr_scheduler_type: cosine
  save_steps: 200
  save_total_limit: 2
