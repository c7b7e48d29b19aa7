"""Arms x seeds, and the statistics that compare them."""
