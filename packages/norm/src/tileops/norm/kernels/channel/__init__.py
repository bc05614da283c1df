"""Group, instance and batch norm, which normalise channels or groups of them."""
