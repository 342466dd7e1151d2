"""Experiments as configs: their defaults, their overrides and their checked form."""
