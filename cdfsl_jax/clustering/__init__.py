"""Pseudo-labels for the unlabelled pool: neighbours on the device, clusters on the host."""
