"""Choosing the images to label, and the local page on which to label them."""
