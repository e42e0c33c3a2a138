"""How to reach an MCP server and which of its tools to offer."""

import os
from collections.abc import Collection, Mapping, Sequence, Set
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from apollia_core.harness.mcp.config import read_servers


class ServerSettings:
    def __init__(
        self,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str | os.PathLike[str]] = (),
        *,
        url: str | None = None,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        only: Collection[str] | None = None,
        exclude: Collection[str] = (),
        dangerous: bool | Collection[str] | None = None,
        trusted: Collection[str] = (),
        sse: bool = False,
        timeout: float | None = None,
        startup_timeout: float = 60.0,
    ) -> None:
        if url is None and isinstance(command, str) and command.startswith(("http://", "https://")):
            command, url = None, command
        if bool(command) == bool(url):
            raise ValueError("an MCP server needs either a command or a url")
        if url and urlsplit(url).scheme not in ("http", "https"):
            raise ValueError("an MCP server's url must start with http:// or https://")
        if isinstance(args, str):
            raise ValueError("args must be a list, not one string")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")
        self.command = os.fspath(command or "")
        self.args = [os.fspath(argument) for argument in args]
        self.url = url
        self.name = name or (urlsplit(url).hostname if url else Path(self.command).stem) or "mcp"
        self.env = dict(env or {})
        self.cwd = None if cwd is None else os.fspath(cwd)
        self.headers = dict(headers or {})
        self.only = None if only is None else _names("only", only)
        self.exclude = _names("exclude", exclude)
        self.dangerous = dangerous if isinstance(dangerous, bool | None) else _names("dangerous", dangerous)
        self.trusted = _names("trusted", trusted)
        self.sse = sse
        self.timeout = timeout
        self.startup_timeout = startup_timeout

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, inputs: Mapping[str, str] | None = None) -> list[Self]:
        """Read an mcp.json as Claude, Cursor or VS Code saves it. `inputs` answers `${input:...}`."""
        return read_servers(Path(path).expanduser(), inputs or {}, cls)

    def __repr__(self) -> str:
        return f"McpServer(name={self.name!r})"  # Everything else may hold a key.


def _names(option: str, names: object) -> list[str]:
    if not isinstance(names, list | tuple | Set) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{option} must be a list of tool names, not {type(names).__name__}")
    return list(names)
