"""A reply and one result for each of its calls, which stays true even if the turn is interrupted."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any, Self

from apollia_core.backends.images import NOT_SHOWN
from apollia_core.harness.tools.results import encodable
from apollia_core.types import LlmResponse, Message, ToolCall

INTERRUPTED = "interrupted before it returned"
WAITING = "not run: it was waiting for the user's approval"
_QUOTED_MARKUP = 300


class Turn:
    def __init__(self, step: int, reply: Message) -> None:
        self.step = step
        self.reply = reply
        self.calls = [ToolCall(call["id"], **call["function"]) for call in reply["tool_calls"]]
        self.results = [_result(call, INTERRUPTED, True) for call in self.calls]
        self.to_run: list[int] = []
        self.waiting: set[int] = set()
        self._contents = [INTERRUPTED] * len(self.calls)  # without advice, which varies

    @classmethod
    def of(cls, step: int, response: LlmResponse) -> Self:
        reply = response.message
        for _ in response.malformed_calls:
            # Providers refuse a result that has no call, so the broken markup gets one.
            function = {"name": "malformed_call", "arguments": {}}
            call = {"id": f"call_{secrets.token_hex(6)}", "type": "function", "function": function}
            reply.setdefault("tool_calls", []).append(call)
        turn = cls(step, reply)
        for index in range(len(response.tool_calls)):
            if response.stop_reason in ("tool_use", "end_turn"):
                turn.to_run.append(index)
            else:
                reason = f"not run: the reply was cut off ({response.stop_reason})."
                turn.answer(index, reason, advice="Call it again, in a shorter reply.")
        for index, malformed in enumerate(response.malformed_calls, len(response.tool_calls)):
            markup = encodable(malformed.text[:_QUOTED_MARKUP]) + "..." * (
                len(malformed.text) > _QUOTED_MARKUP
            )
            turn.answer(
                index, f"this call was not run ({malformed.reason}): {markup}", advice="Write it again."
            )
        return turn

    @classmethod
    def resumed(cls, messages: Sequence[Message], pending: Sequence[ToolCall]) -> Self:
        """The last turn of `messages`, with only its `pending` calls left to run."""
        start = len(messages) - 1
        while start > 0 and messages[start]["role"] == "tool":
            start -= 1
        turn = cls(0, {"tool_calls": []} | messages[start])
        results = list(messages[start + 1 :])
        turn.to_run = [
            index
            for index, (call, result) in enumerate(zip(turn.calls, results, strict=False))
            if call in pending and result["content"] == WAITING
        ]
        if len(results) != len(turn.calls) or len(turn.to_run) != len(pending):
            raise ValueError("history.pending does not match the calls that wait at the end of its messages")
        turn.results, turn.waiting = results, set(turn.to_run)
        return turn

    def answer(self, index: int, content: str, *, is_error: bool = True, advice: str = "") -> None:
        self.waiting.discard(index)
        self._contents[index] = content
        self.results[index] = _result(
            self.calls[index], f"{content}\n{advice}" if advice else content, is_error
        )

    def show(self, index: int, images: Sequence[dict[str, Any]]) -> str:
        """Add images to a result that names them. Returns its text."""
        result = self.results[index]
        text: str = result["content"].replace(NOT_SHOWN, "[image]", len(images))
        result["content"] = [{"type": "text", "text": text}, *images]
        self._contents[index] += repr([hash(image["source"]["data"]) for image in images])
        return text

    def postpone(self, index: int) -> None:
        self.answer(index, WAITING)
        self.waiting.add(index)

    @property
    def failed(self) -> bool:
        return all(result["is_error"] for result in self.results)

    @property
    def outcome(self) -> object:
        """Equal for two turns that made the same calls and got the same results."""
        return [(call.name, call.arguments) for call in self.calls], self._contents


def _result(call: ToolCall, content: str, is_error: bool) -> Message:
    return {
        "role": "tool",
        "tool_call_id": call.id,
        "name": call.name,
        "content": content,
        "is_error": is_error,
    }
