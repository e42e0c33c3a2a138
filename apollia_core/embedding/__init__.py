"""Text to vectors, with a local model."""
