"""What the schedules share."""
