"""The vocabulary projection, and the losses and scores computed inside it."""
