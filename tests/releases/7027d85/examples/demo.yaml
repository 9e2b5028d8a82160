# What `make demo` trains, on one CPU or one GPU. examples/demo.py fills the two data folders first.
model: HuggingFaceTB/SmolLM2-135M
data: ../out/demo/train
eval_data: ../out/demo/eval
fim: {rate: 1, line_rate: 1}  # Every sample is an infill, so the held-out loss is on middles alone.
max_length: 64
completions: 2
training:
  output_dir: ../out/demo/model
  max_steps: 14
  per_device_train_batch_size: 6
  learning_rate: 1e-4
  warmup_steps: 2
  logging_steps: 1
  save_strategy: "no"
