"""The model: plain modules, one stage a file."""
