"""TRL's trainers on the fused head. `logitless.patch` sets this up; nothing here imports TRL.

TRL gives each model a head of its own, a wrapper that answers `fused_lm_head=True` without calling the forward
underneath. On a patched model, `front` answers that call first.
"""

from logitless.hf.trainers.trl.forward import connect

__all__ = ["connect"]
