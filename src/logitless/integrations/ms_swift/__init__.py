"""ms-swift: `--use_liger_kernel true` gets logitless when one of the `--external_plugins` calls `install`."""

from typing import Any


def install(**options: Any) -> None:
    """Have ms-swift's trainers in this process patch their models, with these options of `patch`."""
    # Printing the plugin's path should not wait for transformers.
    from logitless.integrations.ms_swift.trainers import enter

    enter(options)
