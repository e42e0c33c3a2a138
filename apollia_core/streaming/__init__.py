"""The buffer between a producing thread and an async consumer."""

from apollia_core.streaming.token_stream import TokenStream

__all__ = ["TokenStream"]
