"""Prints the path to give to `--external_plugins`."""

from pathlib import Path

print(Path(__file__).with_name("plugin_code.py"))
