"""Load the model as it will train: its weights, its new tokens and its adapter."""
