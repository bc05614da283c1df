"""Continuous batching. Pages, the scheduler and the graphs know nothing of models; the runner joins them."""
