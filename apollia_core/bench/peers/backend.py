"""A peer as a `Backend`: our prompt goes in, and our parser reads what comes out."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from apollia_core.bench.peers.constraint import Markup, call_grammar, call_schema
from apollia_core.bench.report.results import Skipped
from apollia_core.bench.running.systems import Session, Setup
from apollia_core.errors import BackendNotConfigured
from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.prompting.builder import Prompt, PromptBuilder
from apollia_core.runtime import Runtime
from apollia_core.toolcalls import ToolCallParser
from apollia_core.toolcalls.writing import write_calls
from apollia_core.types import (
    Finished,
    JsonSchema,
    MalformedCall,
    ReplyEvent,
    Request,
    TextDelta,
    ToolCall,
    Usage,
)


@dataclass(frozen=True, slots=True)
class Job:
    prompt: list[int] | str  # Token ids, unless the opening of a call was added to them.
    text: str  # The same, for a peer that takes no ids.
    max_tokens: int
    sampling: dict[str, Any]
    tool_names: tuple[str, ...]
    grammar: str | None = None
    schema: JsonSchema | None = None

    @property
    def stream(self) -> bool:
        """A call is of use only when it is whole, so a peer is spared the cost of streaming it."""
        return self.grammar is None


@dataclass(frozen=True, slots=True)
class Done:
    prompt_tokens: int | None
    generated_tokens: int
    cut_off: bool


class Connection(Protocol):
    @property
    def takes_grammar(self) -> bool:
        """If not, it takes a JSON schema, which cannot describe the markup around a call."""

    def complete(self, job: Job) -> AsyncGenerator[str | Done, None]: ...

    async def prefilled(self) -> int | None: ...

    async def aclose(self) -> None: ...


def open_session(setup: Setup, connect: Callable[[], Connection]) -> Session:
    connection = connect()
    return Session(Runtime(backends={"peer": PeerBackend(setup, connection)}), connection.prefilled)


class PeerBackend:
    """Serves what the workloads ask for: prose, or exactly one call."""

    context_length = None

    def __init__(self, setup: Setup, connection: Connection) -> None:
        self._connection = connection
        self._bare = setup.bare_calls or not connection.takes_grammar
        self._model = Model(setup.model, vocab_only=True)
        self._vocabulary = Vocabulary(self._model)
        self._prompts = PromptBuilder(self._model, self._vocabulary, context_length=setup.cache_for(1))

    async def generate(self, request: Request) -> AsyncGenerator[ReplyEvent, None]:
        prompt = self._prompts.build(request)
        text = self._text_of(prompt.tokens)
        sampling = {
            key: value for key, value in dataclasses.asdict(request.sampling).items() if value is not None
        }
        names = tuple(tool.name for tool in request.tools)
        job = Job(prompt.tokens, text, request.max_tokens or -1, sampling, names)
        spared = Markup()
        if request.tool_choice == "required":
            markup = _markup_of(prompt)
            if self._bare:
                spared, markup = markup, Markup(arguments_key=markup.arguments_key)
                job = dataclasses.replace(job, prompt=text + spared.opening, text=text + spared.opening)
            job = dataclasses.replace(
                job, grammar=call_grammar(request.tools, markup), schema=call_schema(request.tools, markup)
            )

        written = spared.opening
        async with aclosing(self._connection.complete(job)) as pieces:
            async for piece in pieces:
                if isinstance(piece, Done):
                    done = piece
                elif job.grammar:
                    written += piece
                elif piece:
                    yield TextDelta(piece)
        for token in self._vocabulary.end_tokens:  # examples/server writes all but one of them out.
            written = written.removesuffix(self._vocabulary.pieces[token].decode())
        calls = _read_calls(prompt, written + ("" if done.cut_off else spared.closing), len(prompt.tokens))
        for call in calls:
            yield call
        usage = Usage(done.prompt_tokens or len(prompt.tokens), done.generated_tokens)
        yield Finished("max_tokens" if done.cut_off else "tool_use" if calls else "end_turn", usage)

    def _text_of(self, tokens: list[int]) -> str:
        added = self._vocabulary.frame[0]  # A peer adds its own BOS to text.
        own = tokens[len(added) :] if tokens[: len(added)] == added else tokens
        return b"".join(self._vocabulary.pieces[token] for token in own).decode()

    async def embed(self, texts: Sequence[str]) -> NoReturn:
        raise BackendNotConfigured("a peer only generates")

    async def aclose(self) -> None:
        await self._connection.aclose()
        self._model.close()


def _markup_of(prompt: Prompt) -> Markup:
    probe = write_calls(prompt.dialect.syntaxes[0], [ToolCall("0", "probe", {"a": 1})])
    parts = re.fullmatch(r'(.*)\{"name": "probe", "(\w+)": \{"a": 1\}\}(.*)', probe, re.DOTALL)
    if parts is None:
        raise Skipped("peers get an equal constraint only for models that write a call as one JSON object")
    return Markup(*parts.groups())


def _read_calls(prompt: Prompt, text: str, serial: int) -> list[ToolCall | MalformedCall]:
    parser = ToolCallParser(prompt.dialect)
    return [
        ToolCall(f"call_{serial}", event.name, event.arguments)
        if event.kind == "call"
        else MalformedCall(event.text, event.reason)
        for event in parser.feed(text) + parser.close()
        if event.kind in ("call", "malformed")
    ]
