"""The other ways to run the same GGUF file, each behind a `Backend`."""
