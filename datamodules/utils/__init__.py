"""Helpers that know nothing of vision: errors, files, random numbers and tables."""
