"""Triton device code and its launchers. `hardware`, `tiles` and both `types` import without Triton."""
