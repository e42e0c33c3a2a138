"""An agent that reads a file through the reference MCP filesystem server. It needs Node.js.

python examples/mcp_files.py [--model REF]
"""

import argparse
import asyncio
import random
import tempfile
from pathlib import Path

from apollia_core import McpServer, Runtime, react
from apollia_core.harness.events import Event, ToolReturned
from apollia_core.models import resolve

SYSTEM = "You answer questions about files. Read the file, then answer in one sentence."
SERVER = "@modelcontextprotocol/server-filesystem@2026.8.31"


def show(event: Event) -> None:
    if isinstance(event, ToolReturned):
        print(f"  {event.call.name} {event.call.arguments}: {event.content}")


async def main(model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "meeting.txt").write_text(f"The meeting is in room {random.randint(100, 999)}.")
        # A small model does better with one tool than with the server's dozen.
        files = McpServer("npx", ["-y", SERVER, folder], name="files", only=["read_text_file"])
        async with Runtime(model=resolve(model, progress=True)) as runtime:
            ctx = runtime.context(tools=[files], on_event=show)
            question = "According to meeting.txt, where is the meeting?"
            print(await react(ctx, SYSTEM, question, temperature=0, tool_choice="required", max_tokens=200))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Ask an agent about a file.")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    asyncio.run(main(parser.parse_args().model))
