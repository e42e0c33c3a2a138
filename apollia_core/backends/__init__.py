"""Adapters from each provider to one stream of events. An SDK is imported when its backend is built."""

from importlib import import_module
from typing import TYPE_CHECKING

from apollia_core.backends.base import Backend, caller
from apollia_core.backends.pricing import Price

__all__ = ["Anthropic", "Backend", "Ollama", "OpenAI", "Price", "Vertex", "caller"]

if TYPE_CHECKING:
    from apollia_core.backends.anthropic import Anthropic
    from apollia_core.backends.ollama import Ollama
    from apollia_core.backends.openai import OpenAI
    from apollia_core.backends.vertex import Vertex
else:  # Their options need pydantic, whose import a local model should not wait for.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{name.lower()}"), name)
