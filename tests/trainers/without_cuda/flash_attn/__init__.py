"""What OpenRLHF imports from flash-attn, which cannot be installed without CUDA. None of it is attention."""
