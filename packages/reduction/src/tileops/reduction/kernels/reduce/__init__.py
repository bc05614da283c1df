"""Reductions along rows or down columns, split over CTAs where the axis is long."""
