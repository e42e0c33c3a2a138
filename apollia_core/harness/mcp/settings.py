"""How to reach an MCP server and which of its tools to offer, from arguments or from mcp.json."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit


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
        dangerous: bool | Collection[str] | None = None,
        timeout: float | None = None,
        startup_timeout: float = 60.0,
    ) -> None:
        if url is None and isinstance(command, str) and command.startswith(("http://", "https://")):
            command, url = None, command
        if bool(command) == bool(url):
            raise ValueError("an MCP server needs either a command or a url")
        if url and urlsplit(url).scheme not in ("http", "https"):
            raise ValueError("an MCP server's url must start with http:// or https://")
        for option, value in (("args", args), ("only", only), ("dangerous", dangerous)):
            if isinstance(value, str):
                raise ValueError(f"{option} must be a list, not one string")
        self.command = os.fspath(command or "")
        self.args = [os.fspath(argument) for argument in args]
        self.url = url
        self.name = name or (urlsplit(url).hostname if url else Path(self.command).stem) or "mcp"
        self.env = dict(env or {})
        self.cwd = None if cwd is None else os.fspath(cwd)
        self.headers = dict(headers or {})
        self.only = only
        self.dangerous = dangerous
        self.timeout = timeout
        self.startup_timeout = startup_timeout

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> list[Self]:
        """Read the servers of an `mcpServers` JSON file. `${NAME}` and `${NAME:-default}` are expanded."""
        try:
            config = json.loads(Path(path).read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not JSON: {error}") from None
        entries = config.get("mcpServers") if isinstance(config, dict) else None
        if not isinstance(entries, dict):
            raise ValueError(f"{path} has no 'mcpServers' object")
        servers = []
        for name, entry in entries.items():
            try:
                if not isinstance(entry, dict):
                    raise ValueError("the entry must be an object")
                if not entry.get("disabled"):
                    servers.append(cls(name=name, **_options(entry)))
            except ValueError as error:
                raise ValueError(f"{path}, server {name!r}: {error}") from None
        return servers

    def __repr__(self) -> str:
        return f"McpServer(name={self.name!r})"  # Everything else may hold a key.


_TEXT, _LIST, _TABLE = "a string", "a list of strings", "an object of strings"
_KEYS = {
    "command": _TEXT,
    "url": _TEXT,
    "cwd": _TEXT,
    "args": _LIST,
    "only": _LIST,
    "env": _TABLE,
    "headers": _TABLE,
}
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


def _options(entry: dict[str, Any]) -> dict[str, Any]:
    """Other programs share these files, so keys that we do not know are left alone."""
    if entry.get("type") == "sse":
        raise ValueError("the SSE transport is not supported; use the server's streamable HTTP address")
    options: dict[str, Any] = {}
    for key, kind in _KEYS.items():
        match entry.get(key):
            case None:
                pass
            case str(text) if kind is _TEXT:
                options[key] = _expand(text)
            case list(items) if kind is _LIST:
                options[key] = [_expand(item) for item in items]
            case dict(table) if kind is _TABLE:
                options[key] = {name: _expand(item) for name, item in table.items()}
            case _:
                raise ValueError(f"{key!r} must be {kind}")
    return options


def _expand(value: object) -> str:
    def lookup(found: re.Match[str]) -> str:
        if (text := os.environ.get(found[1], found[2])) is None:
            raise ValueError(f"the environment variable {found[1]} is not set")
        return text

    return _VARIABLE.sub(lookup, value) if isinstance(value, str) else json.dumps(value)
