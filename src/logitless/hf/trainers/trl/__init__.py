"""TRL's trainers on the fused head. `logitless.patch` sets this up; nothing here imports TRL.

TRL gives each model a head of its own, a wrapper that answers `fused_lm_head=True` without calling the forward
underneath. On a patched model, the wrapper in `forward.py` answers that call first.
"""
