"""What to do with a run's result: merge it, try it and evaluate it."""
