"""Fusing a model's LM head with its loss."""
