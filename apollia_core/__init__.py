"""Fast tool-calling agents on local models.

Each name is imported on first use, so importing this package loads no model, llama.cpp or HTTP library.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from apollia_core.harness import Advice as Advice
    from apollia_core.harness import AgentSession as AgentSession
    from apollia_core.harness import ApprovalNeeded as ApprovalNeeded
    from apollia_core.harness import Conversation as Conversation
    from apollia_core.harness import Ctx as Ctx
    from apollia_core.harness import McpServer as McpServer
    from apollia_core.harness import ToolError as ToolError
    from apollia_core.harness import agent as agent
    from apollia_core.harness import ask_later as ask_later
    from apollia_core.harness import on_message as on_message
    from apollia_core.harness import react as react
    from apollia_core.harness import run_agent as run_agent
    from apollia_core.harness import tool as tool
    from apollia_core.llm.budget import Budget as Budget
    from apollia_core.llm.content import image_from_bytes as image_from_bytes
    from apollia_core.llm.content import image_from_path as image_from_path
    from apollia_core.llm.content import image_from_url as image_from_url
    from apollia_core.llm.content import text as text
    from apollia_core.llm.proxy import LlmProxy as LlmProxy
    from apollia_core.llm.router import LlmRouter as LlmRouter
    from apollia_core.llm.stream import LlmStream as LlmStream
    from apollia_core.memory.index import VectorIndex as VectorIndex
    from apollia_core.prompting.profiles import Profile as Profile
    from apollia_core.runtime import Runtime as Runtime
    from apollia_core.streaming import TokenStream as TokenStream
    from apollia_core.toolcalls import ToolCallParser as ToolCallParser
    from apollia_core.types import LlmResponse as LlmResponse
    from apollia_core.types import Optimisations as Optimisations
    from apollia_core.types import Stats as Stats
    from apollia_core.types import ToolCall as ToolCall
    from apollia_core.types import Usage as Usage
else:  # Hidden from type checkers, which would otherwise accept any name.
    _NAMES = {
        "harness": "Advice AgentSession ApprovalNeeded Conversation Ctx McpServer ToolError "
        "agent ask_later on_message react run_agent tool",
        "llm.budget": "Budget",
        "llm.content": "image_from_bytes image_from_path image_from_url text",
        "llm.proxy": "LlmProxy",
        "llm.router": "LlmRouter",
        "llm.stream": "LlmStream",
        "memory.index": "VectorIndex",
        "prompting.profiles": "Profile",
        "runtime": "Runtime",
        "streaming": "TokenStream",
        "toolcalls": "ToolCallParser",
        "types": "LlmResponse Optimisations Stats ToolCall Usage",
    }
    _MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name in ("backends", "errors", "testing"):
            return import_module(f"{__name__}.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
