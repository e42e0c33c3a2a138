import json
import os

import pytest

from apollia_core import McpServer


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "abc")
    monkeypatch.setenv("EMPTY", "")

    def load(content, name="mcp.json", encoding="utf-8", **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps({"mcpServers": {"a": content}})
        path.write_text(text, encoding, newline="\r\n")
        return McpServer.load(path, **options)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "shape", ['{"mcpServers": X}', '{"inputs": [], "servers": X,}', '{"mcp": {"servers": X}}']
)
def test_servers_load_as_editors_save_them(load, tmp_path, encoding, shape):
    servers = """{
        // The project's files.
        "files": {
            "type": "stdio", "command": "npx", "envFile": "${workspaceFolder}/.env", /* not in git */
            "args": ["${NO_SUCH:-été}", "${EMPTY:-b}", "${workspaceFolder}${/}docs", "Key:${OWN}", 8,],
            "env": {"PORT": 80, "OWN": "${env:SHOP_TOKEN}-${input:pin}", "UNSET": null},
        },
        "shop": {"type": "http", "url": "http://127.0.0.1/mcp", "headers": {"X-Key": "${SHOP_TOKEN}"}},
        "old": {"type": "sse", "serverUrl": "http://127.0.0.1/sse", "description": "Old."},
        "off": {"command": "${NO_SUCH}", "disabled": true},
        "not on": {"command": "x", "enabled": false},
    }"""
    (tmp_path / ".env").write_text("\ufeffREGION='eu west'\r\nPORT=1\r\n")
    files, shop, old = load(shape.replace("X", servers), ".vscode/mcp.json", encoding, inputs={"pin": "7"})
    assert (files.name, files.command) == ("files", "npx")
    assert files.args == ["été", "b", f"{tmp_path}{os.sep}docs", "Key:abc-7", "8"]
    assert files.env == {"REGION": "eu west", "PORT": "80", "OWN": "abc-7"}
    assert (shop.url, shop.headers, shop.sse, old.sse) == (
        "http://127.0.0.1/mcp",
        {"X-Key": "abc"},
        False,
        True,
    )


@pytest.mark.parametrize(
    ("keys", "option", "value"),
    [
        ({"dangerous": True}, "dangerous", True),
        ({"dangerous": ["drop"], "trust": True}, "dangerous", ["drop"]),
        ({"trust": True}, "dangerous", False),
        ({"autoApprove": ["a"], "alwaysAllow": ["b"]}, "trusted", ["a", "b"]),
        ({"disabledTools": ["a"], "excludeTools": ["b"]}, "exclude", ["b", "a"]),
        ({"includeTools": ["a", "b"], "only": ["b", "c"]}, "only", ["b"]),
        ({"includeTools": []}, "only", []),
        ({"tools": ["*"]}, "only", None),
        ({"args": ["${1:-x} ${X#y} $HOME"]}, "args", ["x ${X#y} $HOME"]),
    ],
)
def test_a_key_that_changes_safety_is_honoured(load, keys, option, value):
    (server,) = load({"command": "x", **keys})
    assert getattr(server, option) == value


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("{", "not JSON"),
        ("[]", "no 'mcpServers'"),
        (r'{"servers": {"a": {"command": "C:\Users\x"}}}', "not JSON"),
        ('{"servers": {"a": {"command": "x", "dangerous": true, "dangerous": false}}}', "given twice"),
        ('{"servers": {"a": {}}, "mcpServers": {"a": {}}}', "given twice"),
        ('{"servers": {}, "disabledMcpServers": ["a"]}', "'disabledMcpServers' is not supported"),
        ('{"mcpServers": {}, "mcp": {"excluded": ["a"]}}', "'mcp.excluded' is not supported"),
        ({}, "server 'a': .*command or a url"),
        ({"command": "x", "args": "-y"}, "'args' must be a list"),
        ({"command": "x", "args": [None]}, "only strings and numbers"),
        ({"command": "${NO_SUCH}"}, "NO_SUCH is not set"),
        ({"command": "${env:NO_SUCH}"}, "NO_SUCH is not set"),
        ({"command": "${input:key}"}, "inputs="),
        ({"command": "${config:python.path}"}, "not supported"),
        ({"command": "x", "disabled": "false"}, "true or false"),
        ({"command": "x", "dangerous": "true"}, "true, false or a list"),
        ({"command": "x", "dangerus": True}, "'dangerus' is not supported"),
        ({"command": "x", "sandboxEnabled": True}, "no sandbox"),
        ({"command": "x", "excludeTools": ["drop_*"]}, "list the names"),
        ({"command": "x", "envFile": "absent"}, "'envFile' cannot be read"),
        ({"command": "x", "type": "http"}, "needs a 'url'"),
        ({"url": "http://127.0.0.1", "type": "ws"}, "'ws' is not supported"),
    ],
)
def test_a_wrong_file_names_the_fault(load, content, reason):
    with pytest.raises(ValueError, match=reason):
        load(content)
