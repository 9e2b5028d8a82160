# The weights sharded too:
# torchrun --nproc-per-node 2 -m logitless train examples/engines/zero3.yaml
model: HuggingFaceTB/SmolLM2-135M
data: ../../out/demo/train  # `make demo` leaves these two folders. Name your own.
eval_data: ../../out/demo/eval
fim: {rate: 1}
max_length: 256
engine: zero3
training:
  output_dir: ../../out/zero3
  max_steps: 40
  per_device_train_batch_size: 2
  learning_rate: 1e-4
  eval_strategy: steps
  eval_steps: 20
  save_steps: 20
