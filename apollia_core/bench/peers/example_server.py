"""The batching server in llama-cpp-python's `examples/server`.

Only its chat endpoint takes a schema, so it is given a template that passes our prompt through.
"""

from __future__ import annotations

import importlib.util
import json
import re
import sys
import tempfile
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp

from apollia_core.bench.peers.backend import Done, Job, open_session
from apollia_core.bench.report.results import Skipped
from apollia_core.bench.running.server import HOST, HttpConnection, free_port, serving
from apollia_core.bench.running.systems import Running, Setup

_NEEDS = ("fastapi", "openai", "uvicorn")
_SEQUENCES = 64  # As in its README. Those that are idle hold cached prefixes.


@dataclass(frozen=True, slots=True)
class ExampleServer:
    script: Path | None
    llama_server: Path | None
    tuned: bool = False

    @property
    def name(self) -> str:
        return "examples/server, no flash attention, q8_0 keys" if self.tuned else "examples/server"

    @contextmanager
    def start(self, setup: Setup) -> Iterator[Running]:
        if self.script is None:
            raise Skipped("not found: see --example-server")
        if missing := [name for name in _NEEDS if importlib.util.find_spec(name) is None]:
            raise Skipped(f"it needs: pip install {' '.join(missing)}")
        port = free_port()
        url = f"http://{HOST}:{port}"
        model: dict[str, Any] = {
            "path": str(setup.model),
            "chat_template": "{{ messages[0].content }}",
            "n_ctx": setup.cache_for(setup.in_flight),
            "n_seq_max": max(_SEQUENCES, setup.in_flight),
            "threads": setup.threads,
            "threads_batch": setup.threads,
            "store_logits": False,
        }
        if self.tuned:
            model |= {"flash_attn": False, "type_k": llama_cpp.GGML_TYPE_Q8_0}
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder) / "config.json"
            config.write_text(json.dumps({"server": {"host": HOST, "port": port}, "model": model}))
            with serving(
                [sys.executable, self.script, "-C", config], f"{url}/healthz", self._libraries()
            ) as pid:
                yield Running(partial(open_session, setup, partial(_Connection, url)), pid)

    def _libraries(self) -> dict[str, str]:
        """It imports libmtmd, which our trimmed build of llama-cpp-python lacks and llama-server's has."""
        if self.llama_server is None or not any(self.llama_server.parent.glob("libmtmd.*")):
            return {}
        return dict.fromkeys(["LLAMA_CPP_LIB_PATH", "MTMD_CPP_LIB"], str(self.llama_server.parent))


class _Connection(HttpConnection):
    takes_grammar = False

    async def complete(self, job: Job) -> AsyncGenerator[str | Done, None]:
        body: dict[str, Any] = {
            "messages": [{"role": "user", "content": job.text}],
            "max_tokens": job.max_tokens,
            "stream": job.stream,
            **job.sampling,
        }
        if job.schema:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "call", "schema": job.schema},
            }
        pieces = 0  # A stream reports no usage, and sends a chunk for each token.
        async for message in self.post("/v1/chat/completions", body):
            [choice] = message["choices"]
            if text := choice["delta" if job.stream else "message"].get("content"):
                pieces += 1
                yield text
            if reason := choice.get("finish_reason"):
                usage = message.get("usage") or {"prompt_tokens": None, "completion_tokens": pieces}
                yield Done(usage["prompt_tokens"], usage["completion_tokens"], reason == "length")

    async def prefilled(self) -> int | None:
        metrics = await self.client.get("/metrics")
        total = re.search(r"^llamacpp:prompt_tokens_total (\d+)", metrics.text, re.MULTILINE)
        return int(total[1]) if total else None
