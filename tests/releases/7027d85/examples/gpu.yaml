# One GPU, in bf16 if it has it:
# logitless train examples/engines/gpu.yaml
model: HuggingFaceTB/SmolLM2-135M
data: ../../out/demo/train  # `make demo` leaves these two folders. Name your own.
eval_data: ../../out/demo/eval
fim: {rate: 1}
max_length: 256
training:
  output_dir: ../../out/gpu
  max_steps: 40
  per_device_train_batch_size: 2
  learning_rate: 1e-4
  eval_strategy: steps
  eval_steps: 20
  save_steps: 20
