"""Faster norms, rotary embeddings, gated MLPs and LoRA layers inside a patched model.

A layer is recognised by what it computes: its own forward runs on synthetic tensors and must match one of our ops. It
is probed when it is patched, for the report, and again for each new shape or dtype and after any change to its code.
"""
