"""Callbacks. Each works under any Trainer."""
