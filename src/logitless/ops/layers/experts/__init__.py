"""The experts of a mixture: each token goes through the gated MLPs that the router chose for it.

`mixture.py` has the op, which runs `formula.py` in plain torch or `passes.py` with kernels. `stacks.py` holds one
projection of all the experts, and `grouped.py` multiplies by it.
"""
