# Prefer a call to the right tool over a wrong call or a guess. The adapter brings its base, its LoRA settings, its
# 4-bit loading, its tokenizer and its template.
model: ../../out/tools/qlora
task: dpo
data: pairs.jsonl
eval_fraction: 0.2
max_length: 128
completions: 1
training:
  output_dir: ../../out/tools/dpo
  max_steps: 5
  per_device_train_batch_size: 2
  learning_rate: 5e-5
  logging_steps: 1
