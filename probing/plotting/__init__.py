"""What the figures and sentences of all tasks share."""
