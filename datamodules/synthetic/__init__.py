"""Scenes and stimuli that are generated on demand."""
