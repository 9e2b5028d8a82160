"""Train language models without building the `[tokens, vocabulary]` logits."""
