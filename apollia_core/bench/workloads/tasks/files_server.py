"""An MCP server for the files under one folder, which is its argument."""

import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError


def serve(root: Path) -> None:
    server = MCPServer("files", log_level="CRITICAL")

    def inside(path: str) -> Path:
        file = (root / path.lstrip("/")).resolve()
        if not file.is_relative_to(root) or file.is_dir():
            raise ToolError(f"{path} is not a file of the shared folder")
        return file

    def existing(path: str) -> Path:
        if not (file := inside(path)).is_file():
            raise ToolError(f"no such file: {path}")
        return file

    def new(path: str) -> Path:
        (file := inside(path)).parent.mkdir(parents=True, exist_ok=True)
        return file

    def names() -> list[str]:
        return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())

    @server.tool()
    def list_files() -> str:
        """List the paths of all files."""
        return "\n".join(names())

    @server.tool()
    def search_files(text: str) -> str:
        """List the paths of the files that contain a text."""
        return "\n".join(name for name in names() if text.lower() in read_file(name).lower()) or "no match"

    @server.tool()
    def read_file(path: str) -> str:
        """Give the text of a file."""
        return existing(path).read_text(encoding="utf-8")

    @server.tool()
    def write_file(path: str, text: str) -> str:
        """Create a file, or replace its text."""
        new(path).write_text(text, encoding="utf-8")
        return f"wrote {path}"

    @server.tool()
    def move_file(source: str, destination: str) -> str:
        """Move or rename a file."""
        existing(source).replace(new(destination))
        return f"moved to {destination}"

    @server.tool()
    def delete_file(path: str) -> str:
        """Delete a file."""
        existing(path).unlink()
        return f"deleted {path}"

    server.run()


if __name__ == "__main__":
    serve(Path(sys.argv[1]).resolve())
