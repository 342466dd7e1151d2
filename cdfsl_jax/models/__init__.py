"""Networks and the pure operations on their feature maps."""
