"""The ops of the family."""
