"""Results: how they are collected, saved and shown."""
