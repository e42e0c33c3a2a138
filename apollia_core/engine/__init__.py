"""Batched inference on a local model."""
