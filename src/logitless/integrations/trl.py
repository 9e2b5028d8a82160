"""TRL's own head on a patched model, outside its trainers. Those need only `logitless.patch`."""

from logitless.hf.trainers.trl.forward import connect

__all__ = ["connect"]
