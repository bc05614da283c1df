"""A linear layer and a function of its logits, a chunk of rows at a time."""
