"""One file for each objective, with its batches and its trainer. It is named as the config's `task`."""
