"""Tool calls in a model's output: how each family writes them, and a streaming parser for all."""

from apollia_core.toolcalls.dialects import DIALECTS, Dialect, Syntax
from apollia_core.toolcalls.events import Event
from apollia_core.toolcalls.parser import ToolCallParser

__all__ = ["DIALECTS", "Dialect", "Event", "Syntax", "ToolCallParser"]
