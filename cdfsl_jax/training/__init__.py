"""The one training loop, with its state, optimisers, feed, checkpoints and logs."""
