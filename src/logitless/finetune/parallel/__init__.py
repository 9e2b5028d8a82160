"""Run on several processes: FSDP, DeepSpeed and Ulysses."""
