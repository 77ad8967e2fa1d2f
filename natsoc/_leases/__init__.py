"""One holder at a time, over any store that has a compare-and-set."""
