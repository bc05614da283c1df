"""The schedules of attention, and the parts that they share."""
