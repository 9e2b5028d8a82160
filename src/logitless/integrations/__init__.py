"""Trainers that go around a patched forward, and what it takes to bring them back."""
