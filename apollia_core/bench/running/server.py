"""Starting a peer's server on loopback, and talking to it."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2
import psutil

from apollia_core.bench.report.results import Skipped
from apollia_core.errors import BackendError

HOST = "127.0.0.1"
_START_SECONDS = 300


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serving(
    command: Sequence[str | Path], health_url: str, environment: Mapping[str, str] | None = None
) -> Iterator[int]:
    """Run a server until the block ends, and give its process id once it is ready."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **(environment or {})},
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            with httpx2.Client(trust_env=False) as client:
                while not _is_healthy(client, health_url):
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        last_words = " ".join(log.read().decode(errors="replace").split())[-300:]
                        raise Skipped(f"it did not start: ...{last_words}")
                    time.sleep(0.1)
            yield process.pid
        finally:
            if process.poll() is None:
                for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()


def _is_healthy(client: httpx2.Client, url: str) -> bool:
    try:
        return client.get(url).is_success
    except httpx2.TransportError:
        return False


class HttpConnection:
    def __init__(self, url: str) -> None:
        # A server may close an idle connection just as it is reused; on loopback a new one costs nothing.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self.client = httpx2.AsyncClient(base_url=url, timeout=None, trust_env=False, limits=limits)

    async def post(self, path: str, body: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        """Each JSON object of the reply, whether it is one object, JSON lines or server-sent events."""
        try:
            async with self.client.stream("POST", path, json=body) as response:
                if response.is_error:
                    await response.aread()
                    raise BackendError(f"HTTP {response.status_code}: {response.text[:300]}")
                async for line in response.aiter_lines():
                    if (data := line.removeprefix("data: ")).startswith("{"):
                        message = json.loads(data)
                        if "error" in message:
                            raise BackendError(str(message["error"]))
                        yield message
        except httpx2.TransportError as error:
            raise BackendError(f"the server stopped answering: {error!r}") from error

    async def aclose(self) -> None:
        await self.client.aclose()
