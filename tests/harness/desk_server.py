"""An MCP server on the SDK's high-level API: over stdio, or on the socket whose descriptor is given."""

import socket
import sys

from mcp import types
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("desk", instructions="Tables are lower-case.", log_level="ERROR")


@server.tool()
def drop_table(table: str) -> str:
    return "dropped"


@server.tool(annotations=types.ToolAnnotations(title="Says nothing about safety"))
def titled(table: str) -> str:
    return "done"


@server.tool(annotations=types.ToolAnnotations(destructive_hint=False))
def append(table: str) -> str:
    return "added"


@server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
def count(table: str) -> int:
    return 3


@server.tool()
def report() -> types.CallToolResult:
    summary = types.TextContent(text="Found 1 row.")
    return types.CallToolResult(content=[summary], structured_content={"rows": [{"id": 7}]})


@server.tool()
def link() -> types.CallToolResult:
    found = types.ResourceLink(uri="file:///q3.pdf", name="q3", description="Third quarter")
    return types.CallToolResult(content=[found])


@server.tool()
async def slow(ctx: Context) -> str:
    await ctx.report_progress(1, 2, "half")
    return "done"


@server.tool()
async def unlock(ctx: Context) -> str:
    server.add_tool(lambda: "extra", name="extra")
    await ctx.notify_tools_changed()
    await ctx.session.send_tool_list_changed()
    return "unlocked"


if __name__ == "__main__" and sys.argv[1:]:
    import uvicorn

    app = server.sse_app() if "sse" in sys.argv else server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
elif __name__ == "__main__":
    server.run()
