completions: 0
data: rows.jsonl
eval_fraction: 0.2
lora:
  r: 2
model: model
training:
  learning_rate: 0.01
  max_steps: 4
  output_dir: lora
  per_device_train_batch_size: 2
  save_steps: 2
  use_cpu: true
