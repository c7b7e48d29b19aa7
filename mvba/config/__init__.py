"""The options of a run, and how they are read. Free of torch, so mistakes show at once."""
