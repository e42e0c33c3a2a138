"""Holds only what other Cython code cimports."""
