# LoRA on rows of 65,536 tokens on one GPU. Each row packs whole files, and `memory` recomputes, tiles and offloads
# as far as a row needs. Point `data` at your own long documents or repository.
# logitless check examples/long-context.yaml --card 80GB
# logitless train examples/long-context.yaml
model: Qwen/Qwen3-4B-Instruct-2507
data: ../src
fim: {rate: 0}
max_length: 65536
packing: true
memory: auto
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
training:
  output_dir: ../out/long-context
  num_train_epochs: 1
  per_device_train_batch_size: 1
  learning_rate: 1e-4
  logging_steps: 1
  save_steps: 50
  save_total_limit: 2
