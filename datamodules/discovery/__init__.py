"""What lies under a root: its files, which of them belong together, and their splits."""
