"""Mixed load through the public API, for as long as asked: `python -m tests.soak MINUTES`.

Tiny random-weight models stand in for real ones, so that a run holds very many requests. Their caches
are a fraction of the load. After each round the engines must fall idle with every cell usable.
"""

import gc
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import anyio
import psutil

from apollia_core import Runtime
from apollia_core.bench.workloads.neighbours import BAD_OPTIONS
from apollia_core.engine import sizes
from apollia_core.errors import IncompleteOutput
from tests.engine.random_models import ask, letters, regret, write_model

MODELS = ("llama", "qwen35", "gemma3")
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2:F16"
CACHE_TOKENS = 1024  # a size that llama.cpp does not round up, so that no spare cell hides a leak
USERS, ACTIONS_PER_ROUND = 16, 3
CANARIES = 100  # more than the grammars that are kept compiled
TOLERANCE = 0.1
PATIENCE_SECONDS = 300
ALLOWED_GROWTH = {"MiB": 8, "threads": 0, "files": 0}


class Load:
    """What one runtime's users do, and what they check."""

    def __init__(self, runtime, model, folder):
        self.runtime, self.model, self.done = runtime, model, Counter()
        self._llm, self._rng = runtime.llm, random.Random(0)
        self._database = folder / f"{model.stem}.db"
        # A file of its own: SQLite keeps closed descriptors for as long as any connection has the file open.
        self._resident = runtime.context(memory=folder / f"{model.stem}-resident.db").memory
        self._verified = defaultdict(list)  # by conversation
        self._unverified = set()

    async def round(self):
        actions = [self.prose, self.chat, self.stream, self.blocking, self.schema, self.tool]
        actions += [self.cancel, self.leave_stream, self.drop_stream, self.memory, self.bad_neighbour]

        async def user(name):
            for action in self._rng.choices(actions, k=ACTIONS_PER_ROUND):
                await action(name)
                self.done[action.__name__] += 1

        async with anyio.create_task_group() as tasks:
            for number in range(USERS):
                tasks.start_soon(user, f"user{number}")
        while self.runtime.stats().active_requests:
            await anyio.sleep(0.01)
        await self._fill_the_cache()
        self._verify()

    async def prose(self, _user):
        messages = self._question()
        self._heard(messages, (await self._llm.complete(messages, **self._greedy())).content)

    async def chat(self, _user):
        messages = self._question()
        first = await self._llm.complete(messages, temperature=0, max_tokens=80)
        self._heard(messages, first.content)
        kept = first.content[: self._rng.choice([80, 75])]
        messages += [{"role": "assistant", "content": kept}, {"role": "user", "content": "more"}]
        self._heard(messages, (await self._llm.complete(messages, **self._greedy())).content)

    async def stream(self, _user):
        messages = self._question()
        self._heard(messages, "".join([text async for text in self._llm.stream(messages, **self._greedy())]))

    async def blocking(self, _user):
        messages = self._question()
        complete = partial(self.runtime.blocking.complete, messages, **self._greedy())
        self._heard(messages, (await anyio.to_thread.run_sync(complete)).content)

    async def schema(self, _user):
        canary, schema = self._canary()
        response = await self._llm.complete(self._question(), schema=schema, describe_schema=False)
        assert response.parsed["canary"] == canary, response.content

    async def tool(self, _user):
        canary, schema = self._canary()
        tools = [{"name": "note", "description": "Note it.", "input_schema": schema}]
        response = await self._llm.complete(ask("s", "u"), tools=tools, tool_choice="note")
        assert [call.arguments["canary"] for call in response.tool_calls] == [canary], response

    async def cancel(self, user):
        with anyio.move_on_after(self._rng.expovariate(20)):
            await self._rng.choice([self.chat, self.stream, self.tool])(user)

    async def leave_stream(self, _user):
        messages = self._question()
        async for text in self._llm.stream(messages, temperature=0):
            self._heard(messages, text[:80])
            break

    async def drop_stream(self, _user):
        messages = self._question()
        self._heard(messages, (await anext(self._llm.stream(messages, temperature=0)))[:80])

    async def memory(self, user):
        canary = letters(self._rng.random(), 12)
        async with self.runtime.context(memory=self._database, namespace=user) as ctx:
            await ctx.memory.remember("canary", canary)
            assert await ctx.memory.recall("canary") == canary
        event = await self._resident.record(f"seen {canary}")
        hits = await self._resident.search(canary, mode=self._rng.choice(["keyword"] * 7 + ["hybrid"]))
        assert f"seen {canary}" in [hit["content"] for hit in hits]
        await self._resident.forget(event)

    async def bad_neighbour(self, _user):
        """Mostly the cheap kinds, so that a run still holds very many requests."""
        name = self._rng.choices(list(BAD_OPTIONS), [20, 20, 1, 20, 1, 1])[0]
        with suppress(ValueError, IncompleteOutput), anyio.move_on_after(0.1):
            await self._llm.complete(ask("s", "u"), **BAD_OPTIONS[name](self._rng.randrange(CANARIES)))
        dropped = self.runtime.context(memory=self._database, namespace="dropped")
        assert await dropped.memory.recall("canary") is None

    def _question(self):
        """From a fixed set, so that the bounded caches are full early in the run."""
        number = self._rng.randrange(24)
        return ask(letters(number % 3, 120), letters(100 + number, 5 + 6 * number))

    def _greedy(self):
        return {"temperature": 0, "max_tokens": self._rng.choice([1, 20, 80])}

    def _canary(self):
        canary = letters(self._rng.randrange(CANARIES), 12)
        fields = {"free": {"type": "string", "pattern": "^[a-z]{8}$"}, "canary": {"const": canary}}
        return canary, {"type": "object", "properties": fields, "required": list(fields)}

    def _heard(self, messages, text):
        key = json.dumps(messages)
        if not any(known.startswith(text) for known in self._verified[key]):
            self._unverified.add((key, text))

    def _verify(self):
        """Every token of every greedy reply is one that a cold, lone run would choose."""
        if new := list(self._unverified):
            worst = regret(self.model, [json.loads(key) for key, _ in new], [text for _, text in new])
            assert worst < TOLERANCE, f"{self.model.stem} gave a reply that is not its own"
            for key, text in new:
                self._verified[key].append(text)
            self._unverified.clear()

    async def _fill_the_cache(self):
        """Fails or hangs if llama.cpp, or our count, has lost cells. A reply's last token needs none."""
        messages = [{"role": "user", "content": letters(0, CACHE_TOKENS - 24)}]
        usage = (await self._llm.complete(messages, temperature=0)).usage
        assert usage.prompt_tokens + usage.completion_tokens == CACHE_TOKENS


def measure():
    gc.collect()
    process = psutil.Process()
    workers = sum("AnyIO worker" in thread.name for thread in threading.enumerate())  # They come and go.
    threads = process.num_threads() - workers
    # A mapped file counts whole. How much of it is resident follows the rows that a model has read, and
    # the kernel's needs.
    held = sum(m.size if m.path.startswith("/") else m.rss + m.swap for m in process.memory_maps())
    return {"MiB": held / 2**20, "threads": threads, "files": process.num_fds()}


def growth(samples):
    """From the floor of the run's second third to that of its last: a leak raises it, and noise does not."""
    third = len(samples) // 3
    before, after = samples[-2 * third : -third], samples[-third:]
    return {name: min(s[name] for s in after) - min(s[name] for s in before) for name in ALLOWED_GROWTH}


async def soak(seconds, folder, architectures=MODELS):
    """Raises on a wrong reply or a lost cell. Returns how much the process grew."""
    async with AsyncExitStack() as stack:
        stack.enter_context(patch.object(sizes, "STATE_BYTES", 0))  # As few states as a real model gets.
        loads = []
        for name in architectures:
            model = write_model(folder / f"{name}.gguf", name)
            runtime = Runtime(model, embedding_model=EMBEDDING_MODEL, cache_tokens=CACHE_TOKENS, threads=1)
            await (await stack.enter_async_context(runtime)).llm.embed("loaded")
            loads.append(Load(runtime, model, folder))
        samples, start, next_report = [], time.monotonic(), 0
        while (elapsed := time.monotonic() - start) < seconds or len(samples) < 3:
            with anyio.fail_after(PATIENCE_SECONDS):
                for load in loads:
                    await load.round()
            samples.append(measure())
            if elapsed >= next_report:
                next_report += 60
                print(f"{elapsed:5.0f} s, round {len(samples)}: {samples[-1]}", flush=True)
        for load in loads:
            print(load.model.stem, load.done.total(), dict(load.done), load.runtime.stats(), sep="\n  ")
    return growth(samples)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        grown = anyio.run(soak, 60 * float(sys.argv[1]), Path(scratch))
    print("growth:", grown, "allowed:", ALLOWED_GROWTH)
    sys.exit(any(grown[name] > allowed for name, allowed in ALLOWED_GROWTH.items()))
