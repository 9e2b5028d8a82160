"""Kernels over the vocabulary."""
