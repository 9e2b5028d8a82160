"""Kernels of the decoder's layers."""
