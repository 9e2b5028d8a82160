"""`logitless train`: a thin layer over transformers' Trainer, peft and datasets. `train.py` reads top to bottom."""
