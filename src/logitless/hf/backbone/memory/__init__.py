"""Recomputing, tiling and offloading only as much of each call as the GPU's memory requires.

`planner` is the arithmetic, on the `sizes` that formulas predict and `measure` corrects. `step` carries a plan out,
through the function with which transformers checkpoints each layer, and `calls` decides whether a call is planned.
"""
