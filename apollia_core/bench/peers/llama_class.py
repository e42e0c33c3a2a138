"""llama-cpp-python's `Llama`, with its RAM cache. It serves one request at a time."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import llama_cpp
from llama_cpp.llama_cache import LlamaRAMCache
from llama_cpp.llama_grammar import LlamaGrammar

from apollia_core.bench.peers.backend import Done, Job, open_session
from apollia_core.bench.running.systems import Running, Setup


@dataclass(frozen=True, slots=True)
class LlamaClass:
    tuned: bool = False

    @property
    def name(self) -> str:
        return "Llama, q8_0 keys" if self.tuned else "Llama"

    @contextmanager
    def start(self, setup: Setup) -> Iterator[Running]:
        yield Running(partial(open_session, setup, partial(_Connection, setup, self.tuned)))


class _CountingLlama(llama_cpp.Llama):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.batches: list[int] = []

    def eval(self, tokens: Sequence[int]) -> None:
        self.batches.append(len(tokens))
        super().eval(tokens)


class _Connection:
    takes_grammar = True

    def __init__(self, setup: Setup, tuned: bool) -> None:
        self._llama = _CountingLlama(
            model_path=str(setup.model),
            n_ctx=setup.cache_for(1),
            n_threads=setup.threads,
            n_threads_batch=setup.threads,
            n_gpu_layers=-1,
            type_k=llama_cpp.GGML_TYPE_Q8_0 if tuned else None,
            verbose=False,
        )
        self._llama.set_cache(LlamaRAMCache())
        self._turn = anyio.Semaphore(1)
        self._prefilled = 0

    async def complete(self, job: Job) -> AsyncGenerator[str | Done, None]:
        # It runs on the event loop itself: with one request at a time, a thread would only add cost.
        async with self._turn:
            self._llama.batches.clear()
            chunks: Any = self._llama.create_completion(
                job.prompt,
                max_tokens=job.max_tokens,
                grammar=LlamaGrammar.from_string(job.grammar, verbose=False) if job.grammar else None,
                stream=True,
                **job.sampling,
            )
            for chunk in chunks:
                [choice] = chunk["choices"]
                yield choice["text"]
                if choice["finish_reason"]:
                    batches = self._llama.batches  # The prompt, then each token but the last.
                    self._prefilled += batches[0]
                    prompt_tokens = self._llama.n_tokens - sum(batches[1:])
                    yield Done(prompt_tokens, len(batches), choice["finish_reason"] == "length")

    async def prefilled(self) -> int:
        return self._prefilled

    async def aclose(self) -> None:
        self._llama.close()
