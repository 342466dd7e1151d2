"""A finished encoder: its file, its features and its predictions."""
