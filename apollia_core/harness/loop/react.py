"""`react`: the model calls tools and reads their results until it can answer."""

from __future__ import annotations

import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast, overload

from apollia_core.errors import IncompleteOutput, StepLimitReached
from apollia_core.harness.ctx import Ctx
from apollia_core.harness.loop.advice import Advice
from apollia_core.harness.loop.approval import ApprovalNeeded, Approve
from apollia_core.harness.loop.calls import Runner
from apollia_core.harness.loop.compaction import Window
from apollia_core.harness.loop.conversation import Conversation
from apollia_core.harness.loop.repeats import Repeats
from apollia_core.harness.loop.steps import Stepper
from apollia_core.harness.loop.turn import Turn
from apollia_core.harness.toolbox import DEFAULT_TIMEOUT, ToolSource
from apollia_core.harness.tools.tool import in_thread
from apollia_core.llm.request import Options
from apollia_core.llm.schema import output_schema
from apollia_core.tracing import traced
from apollia_core.types import Default, LlmResponse

if TYPE_CHECKING:
    from pydantic import BaseModel

Model = TypeVar("Model", bound="BaseModel")
Function = TypeVar("Function", bound=Callable[..., Awaitable[Any]])

Task: TypeAlias = str | list[Any] | None

DEFAULT_TEMPERATURE = Default(0.3)
_REPEATS = 3  # of a result, of a failure, or of an answer that does not fit its schema
_DEFAULT_ADVICE = Advice()
_ASK_FOR_ANSWER = "These calls keep giving the same results. Give your final answer now, from what you have."
_CALL = re.compile(r'\A\s*<\S*\s*\[?\s*\{\s*"name"\s*:')
_CALLED_INSTEAD = "the model wrote a call in place of its answer"
_ASK_FOR_JSON = "Now give your final answer as JSON."
_ASK_AGAIN = "Your answer was not accepted: {}\nCorrect it, and give the whole JSON again."


def _as_span(task: Function) -> Function:
    @wraps(task)
    async def run(ctx: Ctx, *arguments: Any, **options: Any) -> Any:
        with traced("invoke_agent", "", str) as span:
            if span:
                span.set({"provider.name": "apollia_core"})
            return await task(ctx, *arguments, **options)

    return cast(Function, run)


@overload
async def react(ctx: Ctx, system: str, user: Task, *, schema: None = None, **options: Any) -> str: ...
@overload
async def react(ctx: Ctx, system: str, user: Task, *, schema: type[Model], **options: Any) -> Model: ...
@overload
async def react(ctx: Ctx, system: str, user: Task, *, schema: Mapping[str, Any], **options: Any) -> Any: ...
@_as_span
async def react(
    ctx: Ctx,
    system: str,
    user: Task,
    *,
    tools: Iterable[ToolSource] | None = None,
    max_steps: int = 15,
    max_repeats: int | None = 10,
    temperature: float | None = DEFAULT_TEMPERATURE,
    history: Conversation | None = None,
    schema: Mapping[str, Any] | type[BaseModel] | None = None,
    tool_choice: str = "auto",
    approve: Approve | None = None,
    tool_timeout: float | None = DEFAULT_TIMEOUT,
    compact_above: int | None = None,
    offload_above: int | None = None,
    stream: bool = True,
    advice: Advice = _DEFAULT_ADVICE,
    **options: Any,
) -> Any:
    """Return the model's final answer: text, or with `schema` the parsed value.

    `tools` defaults to the context's. `tool_choice` applies to the first step. `compact_above` is in tokens
    and `offload_above` in bytes; both follow the model's context by default. Other keywords, such as
    `backend`, `max_tokens` and `seed`, go to each call of the model. With no `user`, the task in
    `history` goes on from where it stopped.
    """
    _check(
        history,
        max_steps,
        max_repeats=max_repeats,
        tool_timeout=tool_timeout,
        compact_above=compact_above,
        offload_above=offload_above,
    )
    history = history or Conversation()
    expected = None if schema is None else output_schema(schema)
    if not isinstance(system, str):
        raise ValueError(f"system must be a str, not {type(system).__name__}")
    if user is None:
        _check_resumable(history, approve)
    selection = await ctx.tools.select(tools)
    runner = Runner(
        ctx,
        selection,
        history.outputs,
        approve=approve,
        advice=advice,
        timeout=tool_timeout,
        offload_above=offload_above,
        backend=options.get("backend"),
    )
    if missing := ctx.offload.missing(history.outputs):
        await in_thread(partial(ctx.offload.restore, missing))
    if ctx.offload and history.messages:
        runner.offer_reader()
    window = Window(history, lambda earlier: runner.system_prompt(system or earlier), user, compact_above)
    settings: Any = {"temperature": temperature, **options}
    model = Stepper(ctx, history, window, runner, stream, settings)

    async def play(turn: Turn) -> None:
        try:
            await runner.run(turn, window.limit)
        finally:
            for message in (turn.reply, *turn.results):
                window.add(message)
            history.pending = [turn.calls[index] for index in sorted(turn.waiting)]
        if history.pending:
            raise ApprovalNeeded(
                f"waiting for approval of {[call.name for call in history.pending]}", history
            )

    # Few backends can hold a reply to a schema while they allow calls, so the schema waits its turn.
    ask: Options = {"tool_choice": tool_choice, "schema": None if selection.tools else schema}
    if history.pending:
        turn = Turn.resumed(window.messages, history.pending)
        window.take_back(1 + len(turn.results))
        await play(turn)
        ask["tool_choice"] = "auto"
    repeats, rounds = Repeats(), 1
    try:
        for step in range(1, max_steps + 1):
            response = await model.ask(step, **ask)
            if not response.tool_calls and not response.malformed_calls:
                if step > 1 and ask["tool_choice"] == "none" and _CALL.search(response.content):
                    raise IncompleteOutput(_CALLED_INSTEAD, response)  # It spelled the refused markup anew.
                window.add(response.message)
                break
            await play(turn := Turn.of(step, response))
            before, rounds = rounds, repeats.add(turn.outcome)
            stuck = rounds >= _REPEATS and (turn.failed or step + 1 == max_steps)
            if not stuck and (rounds == 1 or rounds < (max_repeats or math.inf)):
                ask = {"tool_choice": "auto", "schema": None if selection.tools else schema}
                if before < _REPEATS <= rounds and advice.repeated_result:
                    window.add({"role": "user", "content": advice.repeated_result})
            elif ask["tool_choice"] != "none":
                window.add({"role": "user", "content": _ASK_FOR_ANSWER})
                ask = {"tool_choice": "none", "schema": schema}
        else:
            raise StepLimitReached(f"no answer after {max_steps} steps", list(history.transcript))
    except BaseException:
        window.withdraw_unanswered_task()
        raise

    if expected is None:
        return _whole_text(response)
    misfit, tries = model.misfit, 1
    if ask["schema"] is None:
        try:
            return expected.parse(response)
        except IncompleteOutput as error:
            misfit, tries = error, int(response.content.lstrip().startswith(("{", "[")))  # Prose is no try.
    while misfit:
        if tries == _REPEATS or (tries and response.stop_reason != "end_turn"):
            raise misfit
        words = _ASK_AGAIN.format(ctx.secrets.redact(str(misfit))) if tries else _ASK_FOR_JSON
        window.add({"role": "user", "content": words})
        step, tries = step + 1, tries + 1
        response = await model.ask(step, tool_choice="none", schema=schema)
        if response.tool_calls or response.malformed_calls:
            raise IncompleteOutput(_CALLED_INSTEAD, response)
        window.add(response.message)
        misfit = model.misfit
    return response.parsed


def _check_resumable(history: Conversation, approve: Approve | None) -> None:
    if not history.messages or history.messages[-1].get("role") not in ("user", "tool"):
        raise ValueError("user is None, but history has no unfinished task to go on with")
    if history.pending and approve is None:
        raise ValueError("history has calls that wait for approval, so react needs an approve= hook")


def _whole_text(response: LlmResponse) -> str:
    if response.stop_reason == "max_tokens":
        raise IncompleteOutput("the answer was cut off by max_tokens or the end of the context", response)
    return response.content


def _check(history: object, max_steps: object, **limits: float | None) -> None:
    if not isinstance(history, Conversation | None):
        raise ValueError(
            f"history must be a Conversation, not {type(history).__name__}; use Conversation(messages)"
        )
    if not isinstance(max_steps, int) or max_steps < 1:
        raise ValueError(f"max_steps must be a positive integer, got {max_steps!r}")
    for name, limit in limits.items():
        if limit is not None and not (isinstance(limit, int | float) and limit > 0):
            raise ValueError(f"{name} must be a positive number or None, got {limit!r}")
