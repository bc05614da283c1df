"""The chunked form of the recurrence, for whole sequences."""
