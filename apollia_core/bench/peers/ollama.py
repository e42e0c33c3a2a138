"""A private Ollama server with our GGUF file, in raw mode. Its cloud features are off."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx2

from apollia_core.bench.peers.backend import Done, Job, open_session
from apollia_core.bench.report.results import Skipped
from apollia_core.bench.running.server import HOST, HttpConnection, free_port, serving
from apollia_core.bench.running.systems import Running, Setup

_MODEL = "bench"


@dataclass(frozen=True, slots=True)
class Ollama:
    program: Path | None
    parallel: int = 1

    @property
    def name(self) -> str:
        return "Ollama" if self.parallel == 1 else f"Ollama, {self.parallel} parallel"

    @contextmanager
    def start(self, setup: Setup) -> Iterator[Running]:
        if self.program is None:
            raise Skipped("not found: see --ollama")
        address = f"{HOST}:{free_port()}"
        url = f"http://{address}"
        options = {
            "num_ctx": setup.cache_for(self.parallel) // self.parallel,  # For each slot.
            "num_thread": setup.threads,
            "repeat_penalty": 1.0,
        }
        with tempfile.TemporaryDirectory() as home:
            environment = {
                "HOME": home,
                "OLLAMA_MODELS": str(Path(home) / "models"),
                "OLLAMA_HOST": address,
                "OLLAMA_NO_CLOUD": "1",
                "OLLAMA_KEEP_ALIVE": "-1",
                "OLLAMA_NUM_PARALLEL": str(self.parallel),
            }
            with serving([self.program, "serve"], f"{url}/api/version", environment) as pid:
                _load(url, setup.model, options)
                yield Running(partial(open_session, setup, partial(_Connection, url, options)), pid)


def _load(url: str, model: Path, options: dict[str, Any]) -> None:
    with httpx2.Client(base_url=url, timeout=None, trust_env=False) as client, model.open("rb") as file:

        def post(path: str, **request: Any) -> None:
            response = client.post(path, **request)
            if response.is_error:
                raise Skipped(f"it cannot load the model: {response.text[:300]}")

        digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
        file.seek(0)
        post(f"/api/blobs/{digest}", content=file)
        post("/api/create", json={"model": _MODEL, "files": {"model.gguf": digest}, "stream": False})
        post("/api/generate", json={"model": _MODEL, "options": options, "stream": False})


class _Connection(HttpConnection):
    takes_grammar = False

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url)
        self._options = options

    async def complete(self, job: Job) -> AsyncGenerator[str | Done, None]:
        body: dict[str, Any] = {
            "model": _MODEL,
            "prompt": job.text,
            "raw": True,
            "stream": job.stream,
            "options": {**self._options, **job.sampling, "num_predict": job.max_tokens},
        }
        if job.schema:
            body["format"] = job.schema
        async for message in self.post("/api/generate", body):
            yield message["response"]
            if message["done"]:
                yield Done(
                    message["prompt_eval_count"], message["eval_count"], message["done_reason"] == "length"
                )

    async def prefilled(self) -> None:
        """Its counts include the tokens that it found in its cache."""
