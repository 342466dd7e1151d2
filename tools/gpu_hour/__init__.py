"""What is worth measuring on an accelerator, in slices that resume."""
