"""Prefill: the forward pass for sequences of many queries."""
