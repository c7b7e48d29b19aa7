"""Figures and sentences, from a result's tables alone."""
