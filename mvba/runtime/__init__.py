"""The process that does the work: its devices, its launcher and its signals."""
