"""`react` and its parts."""
