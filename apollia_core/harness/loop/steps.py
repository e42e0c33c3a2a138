"""One step of a task: make room, call the model, and report what it writes."""

from __future__ import annotations

from contextlib import aclosing
from typing import Unpack

from apollia_core.errors import BackendError, ContextOverflow, IncompleteOutput, UnsupportedContent
from apollia_core.harness.ctx import Ctx
from apollia_core.harness.events import Compacted, StepFinished, StepStarted
from apollia_core.harness.loop.calls import Runner
from apollia_core.harness.loop.compaction import OPERATING_SHARE, Window
from apollia_core.harness.loop.conversation import Conversation
from apollia_core.llm.messages import Normalised
from apollia_core.llm.request import Options
from apollia_core.llm.tools import ToolSpecs
from apollia_core.types import LlmResponse, MalformedCall, ReasoningDelta, TextDelta


class Stepper:
    def __init__(
        self, ctx: Ctx, history: Conversation, window: Window, runner: Runner, stream: bool, options: Options
    ) -> None:
        self._ctx = ctx
        self._history = history
        self._window = window
        self._runner = runner
        self._stream = stream
        self._options = options
        self._offered: ToolSpecs | None = None
        self._retries = 0
        self.misfit: IncompleteOutput | None = None

    async def ask(self, step: int, **options: Unpack[Options]) -> LlmResponse:
        """The reply. One that does not fit its schema has no `parsed`, and leaves the reason in `misfit`."""
        window = self._window
        if window.limit is None and (context := self._ctx.llm.context_length(self._options.get("backend"))):
            window.limit = int(context * OPERATING_SHARE)  # A model that loads on first use tells it late.
        if self._offered is not self._runner.specs:
            self._offered = self._runner.specs
            window.offer(self._offered)
        while window.limit and window.tokens > window.limit and await self._compact(step, urgent=False):
            pass
        options = {**self._options, **options, "tools": self._offered}
        self._ctx.events.emit(StepStarted(step, window.messages, options))
        while True:
            try:
                response = await self._reply(step, options)
                break
            except ContextOverflow as overflow:  # The estimate was low, or the context's size unknown.
                if overflow.prompt_tokens:
                    window.calibrate(overflow.prompt_tokens)
                limit = int((overflow.limit or window.tokens) * OPERATING_SHARE)
                window.limit = min(window.limit or limit, limit)
                if not await self._compact(step, urgent=True):
                    raise
            except UnsupportedContent as error:  # A tool's screenshot must not end the task.
                if not window.drop_result_images():
                    raise
                self._runner.shows_images = False
                self._ctx.logger.warning("The images that tools return are only named: %s", error)
        window.calibrate(response.usage.prompt_tokens)
        self._ctx.events.emit(StepFinished(step, response))
        if response.stop_reason == "refusal":
            raise IncompleteOutput(f"the model refused to answer. {response.content}".rstrip(), response)
        return response

    async def _reply(self, step: int, options: Options) -> LlmResponse:
        events = self._ctx.events
        reply = self._ctx.llm.stream(self._window.messages, **options)
        self.misfit = None
        try:
            async with aclosing(reply.events()) as pieces:
                async for piece in pieces:
                    if isinstance(piece, MalformedCall):
                        events.emit_action_parse_error(step=step, raw=piece.text)
                    elif self._stream and isinstance(piece, TextDelta):
                        events.emit_token(piece.text)
                    elif self._stream and isinstance(piece, ReasoningDelta):
                        events.emit_thought(piece.text, step=step)
        except IncompleteOutput as error:
            if error.response is not reply.response:  # From the caller's listener.
                raise
            self.misfit = error
        finally:
            if reply.response:
                self._history.usage += reply.response.usage
        assert reply.response is not None
        return reply.response

    async def _compact(self, step: int, *, urgent: bool) -> bool:
        try:
            done = await self._window.compact(self._summarise, urgent=urgent)
        except BackendError as error:
            self._retries += 1
            self._ctx.logger.warning("The history is kept whole, since summarising it failed: %s", error)
            self._ctx.events.emit_retry(step=step, reason="llm_error", count=self._retries)
            return False
        if done:
            self._ctx.events.emit(Compacted(step, *done))
        return done is not None

    async def _summarise(self, messages: Normalised, max_tokens: int) -> LlmResponse:
        wants_thinking = self._options.get("thinking") is not False
        response = await self._ctx.llm.complete(
            messages,
            backend=self._options.get("backend"),
            temperature=self._options.get("temperature"),
            seed=self._options.get("seed"),
            tools=self._offered,
            tool_choice="none",
            thinking=False,
            max_tokens=max_tokens,
            # A provider could refuse the one, and its reasoning could use up the other.
            unchosen=frozenset({"max_tokens"} | ({"thinking"} if wants_thinking else set())),
        )
        self._history.usage += response.usage
        return response
