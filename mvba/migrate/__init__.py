"""Reads what older releases stored. No other part of the suite knows an older format."""
