"""Compiling the product's programs for accelerators that are not there."""
