"""Holds only what the parser cimports."""
