"""Encode a conversation with a chat template, with the loss on what the model would have to generate."""
