"""One run: its arguments, its folder, its checkpoints and what it prints."""
