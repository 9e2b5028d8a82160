"""One file for each objective: its batches and its trainer."""
