"""Stop a run before a bad step reaches its weights, and say what caused it."""
