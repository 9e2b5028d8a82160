"""What transformers' and TRL's trainers need from a patched model."""
