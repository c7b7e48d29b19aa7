"""Scenes and stimuli that are drawn on demand."""
