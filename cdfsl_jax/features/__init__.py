"""What is read from a frozen encoder, and passing images through it."""
