"""Earlier runs: finding, indexing, comparing and recording them."""
