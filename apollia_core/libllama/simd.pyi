"""Holds only what the graph hook and the sampler cimport."""
