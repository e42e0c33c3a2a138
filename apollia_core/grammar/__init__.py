"""Holds a reply to its tools and schema, with llguidance."""
