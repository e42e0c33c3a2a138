"""Adapters from each provider to one stream of events. SDKs are imported on first use."""

from apollia_core.backends.base import Backend

__all__ = ["Backend"]
