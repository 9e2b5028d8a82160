"""Fusing a model's LM head with its loss.

Sharding engines, offload hooks and adapters all act when a module is called. So a patched model keeps its own forward,
and the fused op runs inside the call of the head's innermost linear, where the weight is whole. The head returns
*placeholder logits*, a `[..., 1]` tensor from the same autograd node as the loss. Engines hook it as they would hook
logits, and the model's loss function, which is ours, makes the loss depend on it.
"""
