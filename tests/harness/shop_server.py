"""An MCP server for the tests: over stdio, or over HTTP on the listening socket whose descriptor is given."""

import os
import socket
import sys

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

ANY = {"type": "object"}
READ_ONLY = types.ToolAnnotations(read_only_hint=True)
TOOLS = [
    *(
        types.Tool(name=name, input_schema=ANY, annotations=READ_ONLY)
        for name in ("pid", "stock.count", "refuse", "hang", "die", "photo")
    ),
    types.Tool(name="wipe", input_schema=ANY, annotations=types.ToolAnnotations(destructive_hint=True)),
]


async def list_tools(ctx, params):
    start = int(params.cursor or 0) if params else 0
    more = str(start + 2) if start + 2 < len(TOOLS) else None
    return types.ListToolsResult(tools=TOOLS[start : start + 2], next_cursor=more)


async def call_tool(ctx, params):
    def text(content, **fields):
        return types.CallToolResult(content=[types.TextContent(text=content)], **fields)

    match params.name:
        case "pid":
            return text(str(os.getpid()))
        case "stock.count":
            return types.CallToolResult(content=[], structured_content={params.arguments["item"]: 3})
        case "refuse":
            return text("out of stock", is_error=True)
        case "photo":
            return types.CallToolResult(
                content=[types.ImageContent(data="iVBORw0KGgo=", mime_type="image/png")]
            )
        case "hang":
            await anyio.sleep_forever()
        case "die":
            os._exit(1)
    return text("wiped")


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def over_http(descriptor):
    import uvicorn
    from starlette.responses import Response

    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        allowed = scope["type"] != "http" or (b"authorization", b"Bearer shop-token") in scope["headers"]
        await (app if allowed else Response(status_code=401))(scope, receive, send)

    uvicorn.Server(uvicorn.Config(guarded, log_level="error")).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    over_http(int(sys.argv[1])) if sys.argv[1:] else anyio.run(over_stdio)
