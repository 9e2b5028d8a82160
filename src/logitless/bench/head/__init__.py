"""`bench head`: the loss alone, from hidden states to their gradients."""
