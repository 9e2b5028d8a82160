"""What a patch does to the decoder as a whole: it computes each real token once."""
