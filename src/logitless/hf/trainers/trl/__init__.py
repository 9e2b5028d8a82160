"""TRL's trainers on the fused head."""
