"""Other libraries' trainers, and what it takes to run each on the fused head."""
