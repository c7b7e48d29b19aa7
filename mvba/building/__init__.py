"""Builds the model that a config describes, and checks the classes that a user brings."""
