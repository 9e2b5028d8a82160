"""Triton device code and its launchers. `hardware`, `tiles` and every `*types` import without Triton."""
