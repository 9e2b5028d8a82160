"""`bench step` and `bench longest`: whole training steps."""
