"""Triton device code and its launchers. `hardware`, `rows` and `tiles` import without Triton; the rest need it."""
