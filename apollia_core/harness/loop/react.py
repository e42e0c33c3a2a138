"""`react`: the model calls tools and reads their results until it can answer."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, overload

from apollia_core.errors import IncompleteOutput, StepLimitReached
from apollia_core.harness.ctx import Ctx
from apollia_core.harness.loop.calls import Approve, Runner, Turn
from apollia_core.harness.loop.compaction import OPERATING_SHARE, Window
from apollia_core.harness.loop.conversation import Conversation
from apollia_core.harness.loop.steps import Stepper
from apollia_core.harness.toolbox import DEFAULT_TIMEOUT, ToolSource
from apollia_core.llm.request import Options
from apollia_core.llm.schema import output_schema
from apollia_core.types import LlmResponse

if TYPE_CHECKING:
    from pydantic import BaseModel

Model = TypeVar("Model", bound="BaseModel")

_REPEATS, _LONGEST_CYCLE = 3, 3
_ASK_FOR_ANSWER = "These calls keep giving the same results. Give your final answer now, from what you have."
_ASK_FOR_JSON = "Now give your final answer as JSON."


@overload
async def react(
    ctx: Ctx, system: str, user: str | list[Any], *, schema: None = None, **options: Any
) -> str: ...
@overload
async def react(
    ctx: Ctx, system: str, user: str | list[Any], *, schema: type[Model], **options: Any
) -> Model: ...
@overload
async def react(
    ctx: Ctx, system: str, user: str | list[Any], *, schema: Mapping[str, Any], **options: Any
) -> Any: ...
async def react(
    ctx: Ctx,
    system: str,
    user: str | list[Any],
    *,
    tools: Iterable[ToolSource] | None = None,
    max_steps: int = 15,
    temperature: float | None = 0.3,
    history: Conversation | None = None,
    schema: Mapping[str, Any] | type[BaseModel] | None = None,
    tool_choice: str = "auto",
    approve: Approve | None = None,
    tool_timeout: float | None = DEFAULT_TIMEOUT,
    compact_above: int | None = None,
    offload_above: int | None = None,
    stream: bool = True,
    **options: Any,
) -> Any:
    """Return the model's final answer: text, or with `schema` the parsed value.

    `tools` defaults to the context's. `tool_choice` applies to the first step. `compact_above` is in tokens
    and `offload_above` in bytes; both follow the model's context by default. Other keywords, such as
    `backend`, `max_tokens` and `seed`, go to each call of the model.
    """
    _check(
        history,
        max_steps,
        tool_timeout=tool_timeout,
        compact_above=compact_above,
        offload_above=offload_above,
    )
    history = history or Conversation()
    expected = None if schema is None else output_schema(schema)
    chosen = await ctx.tools.select(tools)
    runner = Runner(ctx, chosen, approve=approve, timeout=tool_timeout, offload_above=offload_above)
    if ctx.offload and history.messages:
        runner.offer_reader()
    if compact_above is None and (context := ctx.llm.context_length(options.get("backend"))):
        compact_above = int(context * OPERATING_SHARE)
    window = Window(history, system, user, compact_above)
    settings: Any = {"temperature": temperature, **options}
    model = Stepper(ctx, history, window, runner, stream, settings)

    # Few backends can hold a reply to a schema while they allow calls, so the schema waits its turn.
    ask: Options = {"tool_choice": tool_choice, "schema": None if chosen else schema}
    outcomes: deque[object] = deque(maxlen=_REPEATS * _LONGEST_CYCLE)
    try:
        for step in range(1, max_steps + 1):
            response = await model.ask(step, **ask)
            if not response.tool_calls and not response.malformed_calls:
                window.add(response.message)
                break
            turn = Turn(step, response)
            try:
                await runner.run(turn, window.limit)
            finally:
                for message in (turn.reply, *turn.results):
                    window.add(message)
            outcomes.append(turn.outcome)
            if not _repeating(outcomes):
                ask["tool_choice"] = "auto"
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
    with suppress(IncompleteOutput):
        return expected.parse(response)
    window.add({"role": "user", "content": _ASK_FOR_JSON})
    response = await model.ask(step + 1, tool_choice="none", schema=schema)
    value = expected.parse(response)
    window.add(response.message)
    return value


def _repeating(outcomes: deque[object]) -> bool:
    """Whether the latest turns are one short cycle, gone through `_REPEATS` times."""
    return any(
        len(outcomes) >= _REPEATS * cycle
        and all(outcomes[-back] == outcomes[-back - cycle] for back in range(1, (_REPEATS - 1) * cycle + 1))
        for cycle in range(1, _LONGEST_CYCLE + 1)
    )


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
