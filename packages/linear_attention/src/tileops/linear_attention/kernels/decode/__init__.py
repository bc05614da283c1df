"""One token of a recurrence, on a pool of states."""
