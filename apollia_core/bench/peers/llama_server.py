"""llama.cpp's own server, through `/completion`: token ids in, and a GBNF grammar."""

from __future__ import annotations

import re
import shlex
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from apollia_core.bench.peers.backend import Done, Job, open_session
from apollia_core.bench.report.results import Skipped
from apollia_core.bench.running.server import HOST, HttpConnection, free_port, serving
from apollia_core.bench.running.systems import Running, Setup

# A setting is llama-server's flags, and these words. `pinned` is the client's part: it keeps each
# tool set on slots of its own, so that a prefix is evaluated only there.
_PINNED = "pinned"
_SHORTHANDS = {
    "ngram-simple": "--spec-type ngram-simple --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}",
    "ngram-mod": "--spec-type ngram-mod --spec-ngram-mod-n-match {} --spec-ngram-mod-n-max {} "
    "--spec-ngram-mod-n-min 1",
}
_SLOTS = re.compile(r"(?:-np|--parallel) (\d+)")
_DEFAULT_SLOTS = 4
_TOOLSETS = 2

# The likeliest winners come first, so that --abandon saves the most.
SERIAL_SWEEP = (
    "-np 2 -fa off -ctk q8_0 pinned ngram-mod:6:3",
    "-np 2 -fa off -ctk q8_0 ngram-simple:3:4",
    "-np 2 -fa off pinned ngram-mod:4:4",
    "-np 2 -fa off -ctk q8_0",
    "-np 2 -fa on -ctk q8_0 -ctv q8_0 -cram 0 pinned",
    "",
)
CONCURRENT_SWEEP = (
    "-np 2 -fa off -ctk q8_0 -cram 0 pinned ngram-mod:6:3",
    "-np 8 -fa off -ctk q8_0",
    "-np 2 -fa on -cram 0 pinned ngram-mod:6:3",
    "-np 8 -fa on -kvu ngram-mod:6:3",
    "-np 4 -fa off -ctk q8_0 pinned ngram-mod:6:3",
    "-np 2 -fa off -ctk q8_0 ngram-simple:3:4",
    "-np 2 -fa off -ctk q8_0 -cram 0 pinned",
    "-np 4 -fa off -ctk q8_0 pinned",
    "-np 8 -fa off -ctk q8_0 ngram-mod:6:3",
    "-np 2 -fa off -ctk q8_0",
    "-np 8 -fa off",
    "-np 8 -kvu",
    "",
)
PROSE_SWEEP = ("-np 1 -fa off -ctk q8_0", "-np 1 -fa off", "-np 1 -fa on -ctk q8_0 -ctv q8_0", "")


def gpu_sweep(streams: int) -> list[str]:
    options = ("-bs -cram 0", "-bs -kvu -cram 0", "-bs", "", "-kvu")
    return [*(f"-np {streams} {option}".strip() for option in options), ""]


@dataclass(frozen=True, slots=True)
class LlamaServer:
    program: Path | None
    setting: str

    @property
    def name(self) -> str:
        return f"llama-server {self.setting or 'defaults'}"

    @contextmanager
    def start(self, setup: Setup) -> Iterator[Running]:
        with self.serve(setup) as (url, pid):
            connect = partial(_Connection, url, self._slots if _PINNED in shlex.split(self.setting) else 0)
            yield Running(partial(open_session, setup, connect), pid)

    @property
    def _slots(self) -> int:
        given = _SLOTS.search(self.setting)
        return int(given[1]) if given else _DEFAULT_SLOTS

    @contextmanager
    def serve(self, setup: Setup) -> Iterator[tuple[str, int]]:
        """The running server's address and process id."""
        if self.program is None:
            raise Skipped("not found: see --llama-server, and scripts/build-peers.sh to build it")
        words = shlex.split(self.setting)
        flags = [flag for word in words if word != _PINNED for flag in _expand(word)]
        unified = not _SLOTS.search(self.setting) or "-kvu" in flags
        cache = setup.cache_for(min(self._slots, setup.in_flight) if unified else self._slots)
        port = free_port()
        url = f"http://{HOST}:{port}"
        fixed = f"--host {HOST} --port {port} --offline -t {setup.threads} -c {cache}".split()
        with serving([self.program, "-m", setup.model, *fixed, *flags], f"{url}/health") as pid:
            yield url, pid


def _expand(word: str) -> list[str]:
    name, *sizes = word.split(":")
    return _SHORTHANDS[name].format(*sizes).split() if name in _SHORTHANDS and len(sizes) == 2 else [word]


class _Connection(HttpConnection):
    takes_grammar = True

    def __init__(self, url: str, pinned_slots: int) -> None:
        super().__init__(url)
        self._load = [0] * pinned_slots
        self._groups: dict[tuple[str, ...], int] = {}
        self._prefilled = 0

    async def complete(self, job: Job) -> AsyncGenerator[str | Done, None]:
        body: dict[str, Any] = {
            "prompt": job.prompt,
            "n_predict": job.max_tokens,
            "stream": job.stream,
            "response_fields": ["content", "stop", "stop_type", "tokens_evaluated", "timings"],
            **job.sampling,
        }
        if job.grammar:
            body["grammar"] = job.grammar
        with self._slot_for(job) as body["id_slot"]:
            async for message in self.post("/completion", body):
                yield message["content"]
                if message["stop"]:
                    timings = message["timings"]
                    self._prefilled += timings["prompt_n"]
                    yield Done(
                        message["tokens_evaluated"], timings["predicted_n"], message["stop_type"] == "limit"
                    )

    @contextmanager
    def _slot_for(self, job: Job) -> Iterator[int]:
        if len(self._load) < _TOOLSETS:
            yield -1
            return
        group = self._groups.setdefault(job.tool_names, len(self._groups) % _TOOLSETS)
        slot = min(range(group, len(self._load), _TOOLSETS), key=self._load.__getitem__)
        self._load[slot] += 1
        try:
            yield slot
        finally:
            self._load[slot] -= 1

    async def prefilled(self) -> int:
        return self._prefilled
