# For compare_curves.py: 30 short steps in fp32, on the data that `make demo` leaves.
model: HuggingFaceTB/SmolLM2-135M
data: ../out/demo/train
eval_fraction: 0
fim: {rate: 0}
completions: 0
max_length: 64
dtype: float32
training:
  max_steps: 30
  per_device_train_batch_size: 1
  save_strategy: "no"
