"""Adapters from each provider to one stream of events. An SDK is imported when its backend is built."""

from apollia_core.backends.anthropic import Anthropic
from apollia_core.backends.base import Backend
from apollia_core.backends.ollama import Ollama
from apollia_core.backends.openai import OpenAI
from apollia_core.backends.pricing import Price
from apollia_core.backends.vertex import Vertex

__all__ = ["Anthropic", "Backend", "Ollama", "OpenAI", "Price", "Vertex"]
