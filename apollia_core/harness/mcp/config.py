"""Reads mcp.json. Editors differ in their keys, so each is honoured, known to be harmless, or refused."""

from __future__ import annotations

import io
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from apollia_core.errors import BackendNotConfigured

Server = TypeVar("Server")

_URLS = ("url", "serverUrl", "httpUrl")
_ONLY = ("only", "includeTools", "enabledTools", "allowedTools", "tools")
_EXCLUDE = ("exclude", "excludeTools", "disabledTools")
_TRUSTED = ("trusted", "autoApprove", "alwaysAllow")
_TYPES = ("type", "transport", "transportType")
# The unit of `timeout` is seconds in some editors and milliseconds in others.
_HARMLESS = (
    "name",
    "description",
    "comment",
    "note",
    "icon",
    "version",
    "gallery",
    "source",
    "dev",
    "timeout",
)
_KNOWN = {
    *("command", "args", "cwd", "env", "envFile", "headers"),
    *("disabled", "enabled", "dangerous", "trust", "sandboxEnabled"),
    *(*_URLS, *_ONLY, *_EXCLUDE, *_TRUSTED, *_TYPES, *_HARMLESS),
}
_TRANSPORTS = {"stdio": "command", "local": "command", "http": "url", "streamablehttp": "url", "sse": "url"}
# The rest of a file may be another program's settings, so there only what limits tools is refused.
_FILE_LIMITS = re.compile(
    r"sandbox|permissions|dangerous|(allow|den|disable|enabled|exclude).*(mcp|server|tool)", re.I
)
_VARIABLE = re.compile(r"\$\{(?:(\w+):(?![-=?+\d]))?([\w./-]+?)(?::-([^}]*))?\}")


def read_servers(path: Path, inputs: Mapping[str, str], build: Callable[..., Server]) -> list[Server]:
    folder = path.absolute().parent
    workspace = folder.parent if folder.name in (".vscode", ".cursor", ".gemini", ".roo") else folder
    variables = _Variables(workspace, inputs, {})
    servers = []
    for name, entry in _entries(path).items():
        try:
            if not isinstance(entry, dict):
                raise ValueError("the entry must be an object")
            if _flag(entry, "enabled", True) & (not _flag(entry, "disabled", False)):
                servers.append(build(name=name, **_options(entry, variables)))
        except ValueError as error:
            raise ValueError(f"{path}, server {name!r}: {error}") from None
    return servers


def _entries(path: Path) -> dict[str, Any]:
    try:
        import jsonc
    except ModuleNotFoundError as error:
        raise BackendNotConfigured("MCP needs an extra: pip install 'apollia_core[mcp]'") from error
    data = path.read_bytes()
    try:
        config = jsonc.loads(data.decode(json.detect_encoding(data)), object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    config = config if isinstance(config, dict) else {}
    section = config["mcp"] if isinstance(config.get("mcp"), dict) else {}  # VS Code's settings.json
    limits = [key for key, value in config.items() if value and _FILE_LIMITS.match(key)]
    if limits := limits + [f"mcp.{key}" for key in section if key not in ("servers", "inputs")]:
        raise ValueError(f"{path}: {limits[0]!r} is not supported. Limit tools in each server's own entry")
    tables = [
        t for t in (config.get("mcpServers"), config.get("servers"), section.get("servers")) if t is not None
    ]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise ValueError(f"{path} has no 'mcpServers' or 'servers' object")
    try:
        return _unique([pair for table in tables for pair in table.items()])
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, uses in Counter(key for key, _ in pairs).items():
        if uses > 1 and not _is_comment(key):
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)


def _is_comment(key: str) -> bool:
    return key.startswith(("//", "_comment", "$"))


def _options(entry: dict[str, Any], variables: _Variables) -> dict[str, Any]:
    entry = {key: value for key, value in entry.items() if value is not None and not _is_comment(key)}
    if unknown := entry.keys() - _KNOWN:
        raise ValueError(f"the key {min(unknown)!r} is not supported, and may matter for safety. Remove it")
    if _flag(entry, "sandboxEnabled", False):
        raise ValueError("'sandboxEnabled' is not supported: the server would run with no sandbox")
    from_file = (
        _env_file(variables.workspace / variables.text(entry, "envFile")) if "envFile" in entry else {}
    )
    env = from_file | replace(variables, env=from_file).table(entry, "env")
    variables = replace(variables, env=env)
    options: dict[str, Any] = {key: variables.text(entry, key) for key in ("command", "cwd") if key in entry}
    if len(urls := {variables.text(entry, key) for key in _URLS if key in entry}) > 1:
        raise ValueError("it has more than one url")
    options |= {"url": next(iter(urls), None), "env": env, "headers": variables.table(entry, "headers")}
    for kind in (variables.text(entry, key) for key in _TYPES if key in entry):
        if (needed := _TRANSPORTS.get(name := re.sub("[-_]", "", kind.lower()))) is None:
            raise ValueError(f"the type {kind!r} is not supported; use 'stdio', 'http' or 'sse'")
        if not options.get(needed):
            raise ValueError(f"the type {kind!r} needs a {needed!r}")
        options["sse"] = name == "sse"
    return options | {"args": variables.items(entry, "args"), **_safety(entry, variables)}


def _safety(entry: dict[str, Any], variables: _Variables) -> dict[str, Any]:
    def lists(keys: tuple[str, ...]) -> list[list[str]]:
        found = [variables.items(entry, key) for key in keys if key in entry]
        if any("*" in name for names in found if keys is not _ONLY or names != ["*"] for name in names):
            raise ValueError("a tool's name cannot hold '*'; list the names")
        return [names for names in found if names != ["*"]]

    allowed = lists(_ONLY)
    dangerous = entry.get("dangerous", False if _flag(entry, "trust", False) else None)
    if not isinstance(dangerous, bool | list | None):
        raise ValueError("'dangerous' must be true, false or a list of tool names")
    return {
        "only": [name for name in allowed[0] if all(name in names for names in allowed)] if allowed else None,
        "exclude": [name for names in lists(_EXCLUDE) for name in names],
        "trusted": [name for names in lists(_TRUSTED) for name in names],
        "dangerous": dangerous,
    }


def _flag(entry: dict[str, Any], key: str, default: bool) -> bool:
    if not isinstance(value := entry.get(key), bool | None):
        raise ValueError(f"{key!r} must be true or false, with no quotes")
    return default if value is None else value


def _env_file(path: Path) -> dict[str, str]:
    from dotenv import dotenv_values

    try:
        values = dotenv_values(stream=io.StringIO(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise ValueError(f"'envFile' cannot be read: {error}") from None
    return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, slots=True)
class _Variables:
    """Reads an entry's values, with their `${...}` expanded."""

    workspace: Path
    inputs: Mapping[str, str]
    env: Mapping[str, str]  # the entry's own

    def text(self, entry: dict[str, Any], key: str) -> str:
        if not isinstance(entry[key], str):
            raise ValueError(f"{key!r} must be a string")
        return self._expand(key, entry[key])

    def items(self, entry: dict[str, Any], key: str) -> list[str]:
        if not isinstance(items := entry.get(key, []), list):
            raise ValueError(f"{key!r} must be a list of strings")
        return [self._expand(key, item) for item in items]

    def table(self, entry: dict[str, Any], key: str) -> dict[str, str]:
        if not isinstance(table := entry.get(key, {}), dict):
            raise ValueError(f"{key!r} must be an object of strings")
        return {name: self._expand(key, value) for name, value in table.items() if value is not None}

    def _expand(self, key: str, value: object) -> str:
        if not isinstance(value, str | int | float):
            raise ValueError(f"{key!r} may hold only strings and numbers")
        return _VARIABLE.sub(self._lookup, value) if isinstance(value, str) else json.dumps(value)

    def _lookup(self, found: re.Match[str]) -> str:
        source, name, default = found.groups()
        if source == "input":
            if name not in self.inputs:
                raise ValueError(
                    f"it asks for the input {name!r}; pass McpServer.load(inputs={{{name!r}: ...}})"
                )
            return self.inputs[name]
        if source not in (None, "env"):
            raise ValueError(f"{found[0]} is not supported")
        editor = {
            "workspaceFolder": str(self.workspace),
            "workspaceRoot": str(self.workspace),
            "workspaceFolderBasename": self.workspace.name,
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        values = {**self.env, **os.environ} if source else {**os.environ, **self.env, **editor}
        if (text := values.get(name)) is None and default is None:
            raise ValueError(f"the environment variable {name} is not set")
        return text or default or ""
