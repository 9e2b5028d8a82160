"""The private name of verl that its integration wraps."""

BUILD_MODULE = "_build_module"
"""Where the FSDP engine loads a model, before it adds adapters and shards it."""
