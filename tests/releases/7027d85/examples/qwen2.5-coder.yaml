# Fill-in-the-middle for Qwen2.5-Coder, whose tokenizer has the markers already:
# logitless check examples/qwen2.5-coder.yaml
# torchrun --nproc-per-node gpu -m logitless train examples/qwen2.5-coder.yaml
model: Qwen/Qwen2.5-Coder-1.5B
data: ../out/demo/train  # A folder of source code, or rows of prefix, middle and suffix.
fim: {rate: 0.9, level: repo}
max_length: 4096
packing: true
engine: zero3
training:
  output_dir: ../out/qwen2.5-coder
  num_train_epochs: 3
  per_device_train_batch_size: 2
  gradient_accumulation_steps: 4
  learning_rate: 5e-5
  lr_scheduler_type: cosine
  warmup_steps: 10
  gradient_checkpointing: true
  eval_strategy: epoch
  save_steps: 200
  save_total_limit: 2
