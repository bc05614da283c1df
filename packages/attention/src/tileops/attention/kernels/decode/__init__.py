"""Decode: the forward pass for sequences of few queries, and the merging of partial results."""
