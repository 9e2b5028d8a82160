# DPO with LoRA, which teaches a model to prefer short answers: logitless train examples/dpo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: dpo
data: pairs.jsonl
eval_fraction: 0.25
max_length: 512
dpo: {beta: 0.1, loss_type: sigmoid}
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
training:
  output_dir: ../out/dpo-lora
  num_train_epochs: 3
  per_device_train_batch_size: 2
  learning_rate: 1e-4
  logging_steps: 3
