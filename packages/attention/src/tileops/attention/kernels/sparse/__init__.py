"""DeepSeek's sparse attention: scoring the keys, selecting the best, and attending to those."""
