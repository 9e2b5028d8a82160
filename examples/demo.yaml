# What `make demo` trains. examples/demo.py fills the two data folders first.
model: HuggingFaceTB/SmolLM2-135M
data: ../out/demo/train
eval_data: ../out/demo/eval
max_length: 256
training:
  output_dir: ../out/demo/model
  max_steps: 12
  per_device_train_batch_size: 2
  learning_rate: 1e-4
  warmup_steps: 2
  logging_steps: 2
  save_strategy: "no"
