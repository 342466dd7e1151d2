"""Few-shot episodes and the classifiers that solve them."""
