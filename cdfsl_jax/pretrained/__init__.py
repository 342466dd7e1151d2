"""Weights trained elsewhere, read without PyTorch."""
