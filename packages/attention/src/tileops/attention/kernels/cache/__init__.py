"""Writing to a paged KV cache."""
