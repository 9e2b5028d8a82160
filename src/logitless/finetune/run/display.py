"""Where the command line finds the display."""

from logitless.finetune.run.progress import Display

__all__ = ["Display"]
