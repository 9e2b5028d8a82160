"""Noticing TRL's trainers, whether they are imported before the patch or after it.

This is the one place where `hf` reaches up to `integrations`. TRL goes around a patched forward, and `patch` must be
enough. Importing TRL to hook it would cost seconds for those who do not use it, so Trainer's subclasses are watched.
"""

import importlib
from typing import Any


def watch(trainer: Any) -> None:
    if vars(trainer).get("_watched_by_logitless"):
        return
    before = vars(trainer).get("__init_subclass__")

    def on_subclass(cls: Any, **options: Any) -> None:
        (super(trainer, cls).__init_subclass__ if before is None else before.__get__(None, cls))(**options)
        _offer(cls)

    trainer.__init_subclass__ = classmethod(on_subclass)
    trainer._watched_by_logitless = True
    _offer(trainer)


def _offer(cls: Any) -> None:
    if cls.__module__.startswith("trl."):
        importlib.import_module("logitless.hf.trainers.trl.trainers").adopt(cls)
    for subclass in cls.__subclasses__():
        _offer(subclass)
