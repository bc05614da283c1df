"""Inclusive scans along rows or down columns."""
