"""The product beside PyTorch peers, in one run."""
