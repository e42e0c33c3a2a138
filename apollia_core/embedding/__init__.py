"""Text to vectors, and to relevance scores, with a local model."""
