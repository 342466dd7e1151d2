"""Benchmarks, and scripts that rerun the papers' tables. Run them from the checkout: python -m tools.NAME."""
