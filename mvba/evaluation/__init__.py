"""Scores any model beside the baselines, and applies it to new images."""
