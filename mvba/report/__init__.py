"""Figures and HTML pages, drawn from saved tables alone."""
