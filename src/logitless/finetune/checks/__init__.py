"""Find what would ruin a run before it starts. The faults of single rows are found as `data` encodes them."""
