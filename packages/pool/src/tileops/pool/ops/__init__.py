"""The op classes."""
