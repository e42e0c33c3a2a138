"""What an agent runs in: the loop, its context and its tools."""

from apollia_core.harness.agents import AgentSession, agent, on_message, run_agent
from apollia_core.harness.ctx import Ctx
from apollia_core.harness.loop.advice import Advice
from apollia_core.harness.loop.approval import ApprovalNeeded, ask_later
from apollia_core.harness.loop.conversation import Conversation
from apollia_core.harness.loop.react import react
from apollia_core.harness.mcp.server import McpServer
from apollia_core.harness.secrets import Secrets
from apollia_core.harness.tools.functions import tool
from apollia_core.harness.tools.offload import read_output
from apollia_core.harness.tools.tool import ToolError

__all__ = [
    "Advice",
    "AgentSession",
    "ApprovalNeeded",
    "Conversation",
    "Ctx",
    "McpServer",
    "Secrets",
    "ToolError",
    "agent",
    "ask_later",
    "on_message",
    "react",
    "read_output",
    "run_agent",
    "tool",
]
