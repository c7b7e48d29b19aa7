"""From images to a backbone's features, through the cache."""
