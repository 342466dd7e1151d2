"""Images: finding, reading, caching, sampling and augmenting them."""
