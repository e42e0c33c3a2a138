"""`python -m apollia_core.bench`: this library and its peers, measured side by side."""
