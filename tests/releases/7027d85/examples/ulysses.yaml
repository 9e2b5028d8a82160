# ZeRO-3, with each sequence split among 3 processes, since this model has 9 attention heads:
# torchrun --nproc-per-node 3 -m logitless train examples/engines/ulysses.yaml
model: HuggingFaceTB/SmolLM2-135M
data: ../../out/demo/train  # `make demo` leaves these two folders. Name your own.
eval_data: ../../out/demo/eval
fim: {rate: 1}
max_length: 256
engine: ulysses
sequence_parallel: 3
training:
  output_dir: ../../out/ulysses
  max_steps: 40
  per_device_train_batch_size: 2
  learning_rate: 1e-4
  eval_strategy: steps
  eval_steps: 20
  save_steps: 20
